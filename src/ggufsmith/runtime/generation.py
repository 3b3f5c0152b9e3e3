"""One completion: the task that writes it, its result, and the iterator that streams it."""

import random
import weakref
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.runtime.closable import Closable
from ggufsmith.runtime.engine import Engine
from ggufsmith.runtime.params import SamplingParams
from ggufsmith.runtime.rehearsal import Rehearsal
from ggufsmith.runtime.replies import Guide, Reply
from ggufsmith.runtime.sampling import Sampler
from ggufsmith.runtime.scoring import Logprob, logprob_of
from ggufsmith.runtime.stops import StopFinder, Stops
from ggufsmith.runtime.task import Task
from ggufsmith.text.replies.parser import Delta
from ggufsmith.text.replies.tools import ToolCall, as_openai
from ggufsmith.text.tokenizer import StreamDecoder, Tokenizer

FinishReason = Literal["stop", "length", "tool_calls"]
_BANNED = np.float32(-np.inf)


@dataclass(frozen=True)
class Result:
    text: str  # without the end token or the stop string
    tokens: list[int]  # every new id, the one that ended the text included
    # "length": `max_tokens` or the context was reached. None: a stream that did not run to its end.
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # of the prompt's, those that needed no computing
    logprobs: list[Logprob] | None = field(repr=False)  # one for each of `tokens`
    prompt_logprobs: list[Logprob] | None = field(repr=False)  # from the prompt's second token on
    logits: Floats | None = field(repr=False, compare=False)  # row i is what tokens[i] came from
    prompt_logits: Floats | None = field(repr=False, compare=False)  # as `Model.logits` gives
    reasoning: str | None = None  # in a chat, what the model wrote before its answer
    tool_calls: list[ToolCall] = field(default_factory=list)  # those that are whole

    @property
    def message(self) -> dict[str, Any]:
        """The reply in OpenAI's form, to append to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        message |= {"reasoning_content": self.reasoning} if self.reasoning else {}
        calls = [as_openai(call) for call in self.tool_calls]
        return message | ({"tool_calls": calls} if calls else {})

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens)


class Generation(Task):
    """Other threads may read the lists as they grow; `pieces` grows last.

    `lead` is an earlier completion of the same prompt, in the same call. It scores the prompt for
    both, and the engine lets it finish that first.
    """

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        *,
        context: int,
        rng: random.Random,
        decoder: StreamDecoder,
        guide: Guide | None,
        stops: Stops,
        lead: "Generation | None",
    ) -> None:
        self._leads = lead is None
        reads_prompt = params.prompt_logits or params.prompt_logprobs is not None
        super().__init__(prompt, 0 if reads_prompt and self._leads else len(prompt) - 1)
        self.prompt = prompt
        self.params = params
        self.new_tokens: list[int] = []
        self.pieces: list[str] = []  # the text that each new token released, which may be none
        self.asides: dict[int, Delta] = {}  # by the index of a token: its reasoning and calls
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = lead.prompt_logprobs if lead else []
        self.finish_reason: FinishReason | None = None
        self._call_ends: list[int] = []  # the index of the token that made each call whole
        self._logits: list[Floats] = []
        self._prompt_logits: list[Floats] = lead._prompt_logits if lead else []
        room = context - len(prompt)
        self._limit = room if params.max_tokens is None else min(room, params.max_tokens)
        self._end_ids = () if params.ignore_eos else tokenizer.stop_ids
        self._sampler = Sampler(params, prompt, rng)
        self._vocabulary = len(tokenizer)
        self._decoder = decoder
        self._reply = Reply(guide, decoder, self._end_ids) if guide else None
        self._stops = StopFinder(stops)

    def take(self, logits: Floats) -> None:
        params = self.params
        if params.prompt_logits and self._leads and self.wanted < len(self.prompt):
            self._prompt_logits.append(logits.copy())
        for following, row in enumerate(logits, self.wanted + 1):
            if following >= len(self.prompt):
                self._write(row)
            elif params.prompt_logprobs is not None:
                token = self.prompt[following]
                self.prompt_logprobs.append(logprob_of(token, row, params.prompt_logprobs))

    def rehearse(self) -> Rehearsal:
        matcher = self._reply.matcher if self._reply else None
        room = self._limit - len(self.new_tokens)
        return Rehearsal(room, self._sampler, matcher, self._vocabulary)

    def _write(self, logits: Floats) -> None:
        if not self._limit:
            self.finish_reason = "length"
            return
        allowed = self._reply.allowed(len(logits)) if self._reply else None
        token = self._sampler.pick(
            logits if allowed is None else np.where(allowed, logits, _BANNED)
        )
        self.new_tokens.append(token)
        if self._reply and allowed is not None and self.params.temperature > 1:
            self._reply.note_surprise(-logprob_of(token, logits, 0).logprob)
        if self.params.logprobs is not None:
            self.logprobs.append(logprob_of(token, logits, self.params.logprobs))
        if self.params.logits:
            self._logits.append(logits.copy())

        ended = token in self._end_ids
        text = "" if ended else self._text_of(token) + self._stops.stops.marks.get(token, "")
        ended = ended or bool(self._reply and self._reply.is_whole)
        last = ended or len(self.new_tokens) == self._limit
        self.pieces.append(self._stops.push(text + self._text_of(None) if last else text, last))
        if ended or self._stops.found:
            self.finish_reason = "tool_calls" if self.tool_calls else "stop"
        elif last:
            self.finish_reason = "length"
        elif self.tokens is self.prompt:  # which is shared, for as long as the task only waits
            self.tokens = [*self.prompt, token]
        else:
            self.tokens.append(token)

    def _text_of(self, token: int | None) -> str:
        """What the token adds to the answer; or without one, what was held back."""
        if not self._reply:
            return self._decoder.flush() if token is None else self._decoder.push(token)
        delta = self._reply.finish() if token is None else self._reply.push(token)
        if delta.reasoning or delta.calls:
            aside = self.asides.setdefault(len(self.pieces), Delta())
            aside.reasoning += delta.reasoning
            aside.calls += delta.calls
        self._call_ends += [len(self.pieces)] * (len(self._reply.calls) - len(self._call_ends))
        return delta.text

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._reply.calls[:] if self._reply else []

    def reasoning(self, tokens: range) -> str:
        return "".join(self.asides[index].reasoning for index in tokens if index in self.asides)

    def result(self, count: int | None = None) -> Result:
        """As it is now, or as it was after so many tokens."""
        params, count = self.params, len(self.pieces) if count is None else count
        return Result(
            text="".join(self.pieces[:count]),
            tokens=self.new_tokens[:count],
            finish_reason=self.finish_reason if count == len(self.pieces) else None,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.reused or 0,
            logprobs=None if params.logprobs is None else self.logprobs[:count],
            prompt_logprobs=None if params.prompt_logprobs is None else self.prompt_logprobs[:],
            logits=np.array(self._logits[:count], np.float32) if params.logits else None,
            prompt_logits=np.concatenate(self._prompt_logits) if self._prompt_logits else None,
            reasoning=self.reasoning(range(count)) or None,
            tool_calls=self.tool_calls[: bisect_left(self._call_ends, count)],
        )


class Stream(Iterator[str], Closable):
    """Pieces of text, each of whole characters. Closing or dropping it frees its place."""

    def __init__(self, engine: Engine, task: Generation) -> None:
        self._engine = engine
        self._task = task
        self._read = 0
        self._own_end = 0  # of the tokens, after the last step that it waited for
        self._closed = False
        weakref.finalize(self, task.end)
        engine.submit([task])

    def __next__(self) -> str:
        while not (text := self._next_token()[1]):
            pass
        return text

    def with_reasoning(self) -> Iterator[tuple[str, str]]:
        """Pairs of a piece of the reasoning and a piece of the text, of which one may be empty."""
        return filter(any, iter(self._next_token, None))

    def _next_token(self) -> tuple[str, str]:
        pieces = self._task.pieces
        try:
            waits = len(pieces) == (index := self._read)
            self._engine.advance(self._task, until=lambda: len(pieces) > index)
            self._own_end = len(pieces) if waits else self._own_end
            if index == (self._shown if self._closed else len(pieces)):
                raise StopIteration
            self._read += 1
            return self._task.reasoning(range(index, index + 1)), pieces[index]
        except BaseException:
            self.close()
            raise

    @property
    def _shown(self) -> int:
        """How many tokens a step gives depends on timings, so they count only as they are read."""
        written = len(self._task.pieces)
        return self._read if written == self._own_end else written

    @property
    def result(self) -> Result:
        """What has been read so far; or written, if steps for other calls have taken it further."""
        return self._task.result(self._shown)

    def close(self) -> None:
        self._closed = True
        self._task.end()
