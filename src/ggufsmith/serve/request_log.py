"""A line for each request, with counts and times and none of its text."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ggufsmith.errors import printable

ANSWER = "ggufsmith.answer"  # where a request's scope has its `Answer`, once it is made
_MOST_WAITING = 1024  # lines
_SECONDS_TO_FINISH = 1


class RequestLog:
    """A thread writes the lines, so a log that nobody reads loses some and holds up nothing."""

    def __init__(self, app: ASGIApp, write: Callable[[str], object]) -> None:
        self._app, self._write = app, write
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING)
        self._thread = threading.Thread(target=self._write_all, name="ggufsmith-log", daemon=True)
        self._thread.start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, is_whole = time.perf_counter(), None, False

        async def watched(message: Message) -> None:
            nonlocal status, is_whole
            await send(message)
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._app(scope, receive, watched)
        finally:
            now, answer = time.perf_counter(), scope.pop(ANSWER, None)
            outcome = ((answer and answer.failed_with) or status) if is_whole else "closed"
            line = f"{scope['method']:.20} {scope['path']:.80} {outcome} in {now - began:.2f} s"
            line += f": {answer.summary(began, now)}" if answer else ""
            if (scope["path"], status) != ("/health", 200):
                with suppress(queue.Full):
                    self._lines.put_nowait(f"{time.strftime('%F %T')} {printable(line)}")

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=_SECONDS_TO_FINISH)
            self._thread.join(_SECONDS_TO_FINISH)

    def _write_all(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):  # the log is full or gone
                self._write(line)
