"""A generation as an OpenAI choice. A whole answer is one chunk, taken at the end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.scoring import Logprob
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
        logprobs = None if self.task.params.logprobs is None else self.task.logprobs[new]
        content = self._content("".join(self.task.pieces[new]), logprobs, first=not new.start)
        reason = self.task.finish_reason if self.finished else None
        return {"index": self._index, **content, "finish_reason": reason}

    @abstractmethod
    def _content(self, text: str, logprobs: list[Logprob] | None, first: bool) -> Json: ...

    def _spelling(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class TextChoice(Choice):
    """`echo` is the prompt's text, if the answer should start with it."""

    def __init__(
        self, index: int, task: Generation, tokenizer: Tokenizer, echo: str | None
    ) -> None:
        super().__init__(index, task, tokenizer)
        self._echo = echo
        self._decoder = tokenizer.decoder(context=task.prompt if echo is None else ())
        self._offset = 0

    def _content(self, text: str, logprobs: list[Logprob] | None, first: bool) -> Json:
        echo = self._echo if first else None
        content: Json = {"text": (echo or "") + text, "logprobs": None}
        if logprobs is None:
            return content
        tokens, offsets = [entry.token for entry in logprobs], []
        entries: Sequence[Logprob | None] = logprobs
        if echo is not None:
            offsets = self._offsets(self.task.prompt, echo)
            self._offset = len(echo)
        offsets += self._offsets(tokens, "")
        if echo is not None:  # nothing predicts the first token
            tokens = self.task.prompt + tokens
            entries = [None, *self.task.prompt_logprobs, *logprobs]
        content["logprobs"] = {
            "tokens": list(map(self._spelling, tokens)),
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }
        return content

    def _offsets(self, tokens: list[int], text: str) -> list[int]:
        """Where each token starts. A control token or an opening space counts if `text` has it."""
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            piece, spelling = self._decoder.push(token), self._spelling(token)
            spelled = text.startswith(spelling, self._offset)
            self._offset += len(spelling if spelled else piece)
        return offsets

    def _top(self, entry: Logprob) -> dict[str, float]:
        """The alternatives and the token itself. Of two that are spelled alike, the likelier."""
        top: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            top.setdefault(self._spelling(token), logprob)
        return top


class ChatChoice(Choice):
    def __init__(self, index: int, task: Generation, tokenizer: Tokenizer, streamed: bool) -> None:
        super().__init__(index, task, tokenizer)
        self._key = "delta" if streamed else "message"

    def _content(self, text: str, logprobs: list[Logprob] | None, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        if logprobs is None:
            return {self._key: message, "logprobs": None}
        entries = [
            self._entry(entry.token, entry.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in entry.top.items()]}
            for entry in logprobs
        ]
        return {self._key: message, "logprobs": {"content": entries}}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._spelling(token), "logprob": logprob, "bytes": data}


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
