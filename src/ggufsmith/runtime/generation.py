"""One completion: the task that writes it, its result, and the iterator that streams it."""

import random
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.runtime.closable import Closable
from ggufsmith.runtime.engine import Engine
from ggufsmith.runtime.params import SamplingParams
from ggufsmith.runtime.sampling import Sampler
from ggufsmith.runtime.scoring import Logprob, logprob_of
from ggufsmith.runtime.stops import StopFinder, Stops
from ggufsmith.runtime.task import Task
from ggufsmith.text.tokenizer import StreamDecoder, Tokenizer

FinishReason = Literal["stop", "length"]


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
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = lead.prompt_logprobs if lead else []
        self.finish_reason: FinishReason | None = None
        self._logits: list[Floats] = []
        self._prompt_logits: list[Floats] = lead._prompt_logits if lead else []
        room = context - len(prompt)
        self._limit = room if params.max_tokens is None else min(room, params.max_tokens)
        self._end_ids = () if params.ignore_eos else tokenizer.stop_ids
        self._sampler = Sampler(params, prompt, rng)
        self._decoder = decoder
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

    def _write(self, logits: Floats) -> None:
        if not self._limit:
            self.finish_reason = "length"
            return
        token = self._sampler.pick(logits)
        self.new_tokens.append(token)
        if self.params.logprobs is not None:
            self.logprobs.append(logprob_of(token, logits, self.params.logprobs))
        if self.params.logits:
            self._logits.append(logits.copy())

        ended = token in self._end_ids
        last = ended or len(self.new_tokens) == self._limit
        text = "" if ended else self._decoder.push(token) + self._stops.stops.marks.get(token, "")
        self.pieces.append(self._stops.push(text + self._decoder.flush() if last else text, last))
        if ended or self._stops.found:
            self.finish_reason = "stop"
        elif last:
            self.finish_reason = "length"
        elif self.tokens is self.prompt:  # which is shared, for as long as the task only waits
            self.tokens = [*self.prompt, token]
        else:
            self.tokens.append(token)

    def result(self) -> Result:
        params, count = self.params, len(self.pieces)
        return Result(
            text="".join(self.pieces[:count]),
            tokens=self.new_tokens[:count],
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.reused or 0,
            logprobs=None if params.logprobs is None else self.logprobs[:count],
            prompt_logprobs=None if params.prompt_logprobs is None else self.prompt_logprobs[:],
            logits=np.array(self._logits[:count], np.float32) if params.logits else None,
            prompt_logits=np.concatenate(self._prompt_logits) if self._prompt_logits else None,
        )


class Stream(Iterator[str], Closable):
    """Pieces of text, each of whole characters. Closing or dropping it frees its place."""

    def __init__(self, engine: Engine, task: Generation) -> None:
        self._engine = engine
        self._task = task
        self._read = 0
        weakref.finalize(self, task.end)
        engine.submit([task])

    def __next__(self) -> str:
        pieces = self._task.pieces
        try:
            while True:
                self._engine.advance(self._task, until=lambda: len(pieces) > self._read)
                if len(pieces) == self._read:
                    raise StopIteration
                self._read += 1
                if piece := pieces[self._read - 1]:
                    return piece
        except BaseException:
            self.close()
            raise

    @property
    def result(self) -> Result:
        """What has been generated so far."""
        return self._task.result()

    def close(self) -> None:
        self._task.end()
