"""The reply to one request to generate, as one JSON object or as a stream of events."""

import asyncio
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence

from starlette.types import Send

from ggufsmith.errors import warn
from ggufsmith.serve.choices import Choice, Json, usage
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.encoding import encoded
from ggufsmith.serve.refusals import Refusal
from ggufsmith.serve.requests import Body, ChatBody

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_BLOCK = 1 << 15  # characters that are made and sent in one turn of the event loop


class Answer:
    def __init__(self, model: str, body: Body, choices: Sequence[Choice]) -> None:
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

    async def deliver(self, dispatcher: Dispatcher, send: Send) -> None:
        """However this ends, its tasks end too."""
        with dispatcher.running(self.tasks):
            await (self._send_stream if self._streams else self._send_whole)(dispatcher, send)

    async def _send_whole(self, dispatcher: Dispatcher, send: Send) -> None:
        await dispatcher.until(lambda: all(task.done for task in self.tasks) or self._failure())
        self._raise_failure()
        choices = (choice.take() for choice in self._choices)
        report = self._heading | {"choices": choices, "usage": usage(self.tasks, self._n)}
        blocks = _blocks(encoded(report))
        first, headers = next(blocks), [(b"content-type", b"application/json")]
        if len(first) < _BLOCK:  # and so the only one
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_blocks(send, [first])
        await _send_blocks(send, blocks)
        await send({"type": "http.response.body"})

    async def _send_stream(self, dispatcher: Dispatcher, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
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

    def _failure(self) -> Exception | None:
        return next((task.error for task in self.tasks if task.error), None)

    def _raise_failure(self) -> None:
        if error := self._failure():
            if not isinstance(error, Refusal):
                warn(f"a request failed: {error!r}")
            raise Refusal.failure(error)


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
