"""Takes in a request's body within bounds, and gives its slow work a thread that fits its size."""

import asyncio
import bisect
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import Request

from ggufsmith.serve.refusals import Refusal

Outcome = TypeVar("Outcome")

# Bytes. Each size of body has a thread, so a request waits only behind others of about its cost.
_LANE_SIZES = (1 << 14, 1 << 18)
MOST_LARGE_BODIES = 32  # times the largest body: bytes that are held, past each one's first 16 KiB


class Intake:
    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._room = MOST_LARGE_BODIES * max_body
        self._lanes = {
            (lane, compiles): ThreadPoolExecutor(1, "ggufsmith-intake")
            for lane in range(len(_LANE_SIZES) + 1)
            for compiles in (False, True)
        }

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """Its bytes count as held until the block ends."""
        self._refuse_over_limit(int(request.headers.get("content-length", 0)))
        body, charged = bytearray(), 0
        try:
            async for chunk in request.stream():
                body += chunk
                self._refuse_over_limit(len(body))
                if (more := len(body) - _LANE_SIZES[0] - charged) > self._room:
                    raise Refusal(429, "too many large requests; try again shortly", "queue_full")
                self._room -= max(0, more)
                charged += max(0, more)
            body, whole = bytearray(), bytes(body)
            yield whole
        finally:
            self._room += charged

    async def run(self, size: int, work: Callable[[], Outcome], compiles: bool = False) -> Outcome:
        """If the caller is cancelled first, the work never starts. A short grammar can take long
        to compile, so work that `compiles` one has threads of its own."""
        lane = self._lanes[bisect.bisect(_LANE_SIZES, size), compiles]
        return await asyncio.wrap_future(lane.submit(work))

    def _refuse_over_limit(self, size: int) -> None:
        if size > self._max_body:
            message = f"the body is over the limit of {self._max_body:,} bytes; send less"
            raise Refusal(413, message, "request_too_large")
