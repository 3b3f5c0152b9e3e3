"""A generation as an OpenAI choice. A whole answer is one chunk, taken at the end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.scoring import Logprob
from ggufsmith.serve.encoding import LongList
from ggufsmith.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice(ABC):
    def __init__(self, index: int, task: Generation, tokenizer: Tokenizer) -> None:
        self.task = task
        self.finished = False  # whether the last chunk has been taken
        self._index = index
        self._tokenizer = tokenizer
        self._taken = 0

    @property
    def has_news(self) -> bool:
        return not self.finished and (self.task.done or len(self.task.pieces) > self._taken)

    def take(self, most: int | None = None) -> Json:
        """What the task has written since the last call, or `most` tokens of it."""
        done = self.task.done  # first, since another thread adds the pieces
        left = len(self.task.pieces) - self._taken
        count = min(left, most or left)
        new = slice(self._taken, self._taken + count)
        self._taken, self.finished = new.stop, done and count == left
        content = self._content(new)
        reason = self.task.finish_reason if self.finished else None
        return {"index": self._index, **content, "finish_reason": reason}

    @abstractmethod
    def _content(self, new: slice) -> Json:
        """For these of the task's tokens."""

    def _text(self, new: slice) -> str:
        return "".join(self.task.pieces[new])

    def _logprobs(self, new: slice) -> list[Logprob] | None:
        return None if self.task.params.logprobs is None else self.task.logprobs[new]


class Echo(NamedTuple):
    """The prompt, for one choice that starts with it."""

    text: str
    columns: dict[str, LongList]


def echoes(text: str, lead: Generation, tokenizer: Tokenizer, n: int) -> list[Echo]:
    """For the `n` choices of one prompt. Its tokens are spelled once, when they are first sent."""

    def entries() -> Iterator[Logprob | None]:
        yield None  # nothing predicts the first token
        yield from lead.prompt_logprobs

    offsets = _Offsets(tokenizer, (), 0).of(lead.prompt, text)
    columns = _columns(tokenizer, lead.prompt, entries, offsets)
    copies = {name: column.copies(n) for name, column in columns.items()}
    return [Echo(text, {name: each[i] for name, each in copies.items()}) for i in range(n)]


class TextChoice(Choice):
    """`tail` is the prompt's `printed_tail`."""

    def __init__(
        self, index: int, task: Generation, tokenizer: Tokenizer, tail: list[int], echo: Echo | None
    ) -> None:
        super().__init__(index, task, tokenizer)
        self._echo = echo
        self._offsets = _Offsets(tokenizer, tail, len(echo.text) if echo else 0)

    def _content(self, new: slice) -> Json:
        text, logprobs = self._text(new), self._logprobs(new)
        echo, self._echo = self._echo, None
        content: Json = {"text": echo.text + text if echo else text, "logprobs": None}
        if logprobs is not None:
            tokens = [entry.token for entry in logprobs]
            own = _columns(self._tokenizer, tokens, lambda: logprobs, self._offsets.of(tokens, ""))
            content["logprobs"] = {k: echo.columns[k] + v if echo else v for k, v in own.items()}
        return content


class _Offsets:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], start: int) -> None:
        self._tokenizer, self._decoder, self._next = tokenizer, tokenizer.decoder(before), start

    def of(self, tokens: list[int], text: str) -> Iterator[int]:
        """Where each token starts. A control token or an opening space counts if `text` has it."""
        for token in tokens:
            start, piece = self._next, self._decoder.push(token)
            spelling = spelling_of(self._tokenizer, token)
            self._next += len(spelling if text.startswith(spelling, start) else piece)
            yield start


def _columns(
    tokenizer: Tokenizer,
    tokens: list[int],
    entries: Callable[[], Iterable[Logprob | None]],
    offsets: Iterable[int],
) -> dict[str, LongList]:
    def top(entry: Logprob) -> dict[str, float]:
        """The alternatives and the token itself. Of two that are spelled alike, the likelier."""
        spelled: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            spelled.setdefault(spelling_of(tokenizer, token), logprob)
        return spelled

    return {
        "tokens": LongList(spelling_of(tokenizer, token) for token in tokens),
        "token_logprobs": LongList(entry and entry.logprob for entry in entries()),
        "top_logprobs": LongList(entry and top(entry) for entry in entries()),
        "text_offset": LongList(offsets),
    }


def spelling_of(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def usage(tasks: Sequence[Generation], n: int) -> Json:
    """Each prompt counts once, though it has `n` tasks."""
    prompt = sum(len(task.prompt) for task in tasks[::n])
    completion = sum(len(task.new_tokens) for task in tasks)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(task.reused or 0 for task in tasks[::n])},
    }
