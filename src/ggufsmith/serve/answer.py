"""The life of one request to generate: its place in the queue, its tasks, and its reply."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ggufsmith.errors import warn
from ggufsmith.serve.choices import Choice, Json, usage
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.refusals import Refusal
from ggufsmith.serve.requests import Body, ChatBody

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Answer(Response):
    """Does all its work while it is sent, so that however sending ends, its places are freed.

    `prepare` makes the choices. It tokenizes, so it runs outside the event loop.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        model: str,
        body: Body,
        prompts: int,
        prepare: Callable[[], Sequence[Choice]],
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._body = body
        self._n = body.n or 1
        self._sequences = prompts * self._n
        self._prepare = prepare
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        id = f"{prefix}-{secrets.token_hex(12)}"
        self._heading = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.places(self._sequences):
            self._choices = await asyncio.to_thread(self._prepare)
            self._tasks = [choice.task for choice in self._choices]
            watcher = asyncio.create_task(self._end_on_hang_up(receive))
            try:
                with self._dispatcher.running(self._tasks):
                    if self._body.stream:
                        await self._send_stream(send)
                        return
                    await self._dispatcher.until(lambda: all(task.done for task in self._tasks))
            finally:
                watcher.cancel()
        self._raise_failure()
        whole = await asyncio.to_thread(self._whole)
        await whole(scope, receive, send)

    async def _end_on_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        for task in self._tasks:
            task.end(Refusal(499, "the client has left"))
        self._dispatcher.wake()

    def _whole(self) -> Response:
        choices = [choice.take() for choice in self._choices]
        report = {"choices": choices, "usage": usage(self._tasks, self._n)}
        return JSONResponse(self._heading | report)

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for chunks in self._chunks():
                events = b"".join(_event(self._heading | chunk) for chunk in chunks)
                await send({"type": "http.response.body", "body": events, "more_body": True})
            last = b"data: [DONE]\n\n"
        except Refusal as refusal:
            last = _event(refusal.body())
        await send({"type": "http.response.body", "body": last})

    async def _chunks(self) -> AsyncIterator[list[Json]]:
        """A chunk for each token; those that are ready together go out in one write."""
        while not all(choice.finished for choice in self._choices):
            await self._dispatcher.until(lambda: any(choice.has_news for choice in self._choices))
            chunks: list[Json] = []
            for choice in self._choices:
                while choice.has_news:
                    chunks.append({"choices": [choice.take(1)]})
            self._raise_failure()
            yield chunks
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield [{"choices": [], "usage": usage(self._tasks, self._n)}]

    def _raise_failure(self) -> None:
        for task in self._tasks:
            if task.error:
                if not isinstance(task.error, Refusal):
                    warn(f"a request failed: {task.error!r}")
                raise Refusal.failure(task.error)


def _event(content: Json) -> bytes:
    return b"data: " + json.dumps(content, separators=(",", ":")).encode() + b"\n\n"
