"""The reply to one request for the model's work, as one JSON object or as a stream of events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from starlette.types import Send

from ggufsmith.errors import warn
from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.task import Task
from ggufsmith.serve.choices import Choice, Json, usage
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.encoding import encoded
from ggufsmith.serve.refusals import Refusal
from ggufsmith.serve.requests import ChatBody, GenerationBody

Kind = TypeVar("Kind", bound=Task)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_BLOCK = 1 << 15  # characters that are made and sent in one turn of the event loop


class Answer(ABC, Generic[Kind]):
    tasks: list[Kind]
    failed_with: int | None = None  # a status, which a stream can no longer send as its own

    async def deliver(self, dispatcher: Dispatcher, send: Send) -> None:
        """However this ends, its tasks end too."""
        with dispatcher.running(self.tasks):
            await self._send(dispatcher, send)

    @abstractmethod
    def summary(self, began: float, now: float) -> str:
        """Its tokens and speed, for the log. The times are `perf_counter`'s."""

    @abstractmethod
    async def _send(self, dispatcher: Dispatcher, send: Send) -> None: ...

    async def _until_done(self, dispatcher: Dispatcher) -> None:
        await dispatcher.until(lambda: all(task.done for task in self.tasks) or self._failure())
        self._raise_failure()

    async def _send_whole(self, send: Send, report: Json) -> None:
        blocks = _blocks(encoded(report))
        first, headers = next(blocks), [(b"content-type", b"application/json")]
        if len(first) < _BLOCK:  # and so the only one
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_blocks(send, [first])
        await _send_blocks(send, blocks)
        await send({"type": "http.response.body"})

    def _failure(self) -> Exception | None:
        return next((task.error for task in self.tasks if task.error), None)

    def _raise_failure(self) -> None:
        if error := self._failure():
            if not isinstance(error, Refusal):
                warn(f"a request failed: {error!r}")
            self.failed_with = Refusal.failure(error).status
            raise Refusal.failure(error)


class Completions(Answer[Generation]):
    def __init__(self, model: str, body: GenerationBody, choices: Sequence[Choice]) -> None:
        self._choices = choices
        self.tasks = [choice.task for choice in choices]
        self._n = body.n or 1
        self._streams = body.stream
        self._ends_with_usage = body.stream_options and body.stream_options.include_usage
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        id = f"{prefix}-{secrets.token_hex(12)}"
        self._heading = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._first: tuple[float, int] | None = None  # when tokens were first seen, and how many

    def summary(self, began: float, now: float) -> str:
        counts, written = usage(self.tasks, self._n), self._written()
        cached = counts["prompt_tokens_details"]["cached_tokens"]
        said = f"{counts['prompt_tokens']:,} prompt tokens ({cached:,} cached), {written:,} new"
        if not (self._first and written):
            return said
        first, early = self._first
        speed = (written - early) / (now - first) if written > early else written / (now - began)
        return f"{said}, the first after {first - began:.2f} s, {speed:,.1f} tokens/s"

    async def _send(self, dispatcher: Dispatcher, send: Send) -> None:
        if self._streams:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await dispatcher.until(lambda: any(task.pieces or task.done for task in self.tasks))
        self._first = time.perf_counter(), self._written()
        await (self._send_stream if self._streams else self._send_choices)(dispatcher, send)

    def _written(self) -> int:
        return sum(len(task.pieces) for task in self.tasks)

    async def _send_choices(self, dispatcher: Dispatcher, send: Send) -> None:
        await self._until_done(dispatcher)
        choices: Iterator[Json] = (choice.take() for choice in self._choices)
        if any(task.asides for task in self.tasks):  # which are gathered token by token
            choices = iter(await asyncio.to_thread(list, choices))
        await self._send_whole(
            send, self._heading | {"choices": choices, "usage": usage(self.tasks, self._n)}
        )

    async def _send_stream(self, dispatcher: Dispatcher, send: Send) -> None:
        try:
            while not all(choice.finished for choice in self._choices):
                await dispatcher.until(lambda: any(choice.has_news for choice in self._choices))
                self._raise_failure()
                await _send_blocks(send, _blocks(self._news()))
            self._raise_failure()
            last = "data: [DONE]\n\n"
            if self._ends_with_usage:
                counts = {"choices": [], "usage": usage(self.tasks, self._n)}
                last = "".join(_event(self._heading | counts)) + last
        except Refusal as refusal:
            last = "".join(_event(refusal.body()))
        await send({"type": "http.response.body", "body": last.encode()})

    def _news(self) -> Iterator[str]:
        """An event for each token."""
        for choice in self._choices:
            while choice.has_news and not choice.task.error:
                yield from _event(self._heading | {"choices": iter([choice.take(1)])})


def _event(content: Json) -> Iterator[str]:
    yield "data: "
    yield from encoded(content)
    yield "\n\n"


def _blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    block = bytearray()
    for piece in pieces:
        block += piece.encode()
        if len(block) >= _BLOCK:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


async def _send_blocks(send: Send, blocks: Iterable[bytes]) -> None:
    """`send` waits only while the client is behind, so others need a turn of their own."""
    for block in blocks:
        await send({"type": "http.response.body", "body": block, "more_body": True})
        await asyncio.sleep(0)
