"""The life of one request for the model's work, which ends the moment that its client goes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ggufsmith.serve.answer import Answer
from ggufsmith.serve.bodies import Body
from ggufsmith.serve.connections import TASKS
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.intake import Intake
from ggufsmith.serve.request_log import ANSWER

Kind = TypeVar("Kind", bound=Body)
Outcome = TypeVar("Outcome")


class Exchange(Response, Generic[Kind]):
    """Does all its work while it is sent. `prepare` tokenizes, so it runs outside the loop."""

    def __init__(
        self,
        intake: Intake,
        dispatcher: Dispatcher,
        kind: type[Kind],
        prepare: Callable[[Kind], Answer[Any]],
    ) -> None:
        super().__init__()
        self._intake, self._dispatcher = intake, dispatcher
        self._kind, self._prepare = kind, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            async with self._intake.body(Request(scope, receive)) as data:
                answer = await _while_connected(receive, self._read(data))
            del data
            scope[ANSWER], scope["state"][TASKS] = answer, answer.tasks
            try:
                await _while_connected(receive, answer.deliver(self._dispatcher, send))
            finally:
                del scope["state"][TASKS]  # which lasts as long as the connection

    async def _read(self, data: bytes) -> Answer[Any]:
        run = partial(self._intake.run, len(data))
        body = await run(partial(self._kind.parse, data, self._dispatcher.sizes))
        self._dispatcher.refuse_without_room(body.sequences)
        return await run(partial(self._prepare, body), body.needs_grammar)


async def _while_connected(receive: Receive, work: Awaitable[Outcome]) -> Outcome:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    worker, watcher = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([worker, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not worker.done():
            raise ClientDisconnect
        return worker.result()
    finally:
        worker.cancel()
        watcher.cancel()
        del worker  # or its exception's traceback would keep it, and the request, in a cycle
