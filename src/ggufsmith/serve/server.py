"""Listens, and serves until a signal comes."""

import asyncio
import ipaddress
import socket

import uvicorn

from ggufsmith.errors import Error, warn
from ggufsmith.quantities import checked
from ggufsmith.runtime.model import Model
from ggufsmith.serve.access import url_host
from ggufsmith.serve.app import ServerConfig, create_app
from ggufsmith.serve.connections import ACCEPTED_AT_ONCE, Connection, drop_stalled
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.request_log import RequestLog

_BACKLOG = 1024
_SECONDS_TO_FINISH = 1  # for answers to be read, once the server is told to stop


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Before the model loads, so that a port in use shows at once."""
    checked("the port", port, int, 0, 65535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # the latter for a name that IDNA cannot encode
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise Error(
            f"cannot listen on {host}:{port} ({cause})", "choose another --host or --port"
        ) from error
    # Connections inherit this, and without it small events wait for acknowledgements.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warn(f"whoever can reach {host} may use the model; --api-key restricts that")
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{url_host(host)}:{port}/v1"


class Server(uvicorn.Server):
    """`run([listener])` serves until a signal comes or `should_exit` is set."""

    def __init__(self, model: Model, config: ServerConfig) -> None:
        def app() -> object:  # called in the event loop, which the dispatcher needs
            self._dispatcher = Dispatcher(model, config.max_queue)
            self._log = RequestLog(create_app(model, self._dispatcher, config), config.log)
            return self._log

        settings = uvicorn.Config(
            app,
            factory=True,
            lifespan="off",
            http=Connection,
            ws="none",
            backlog=ACCEPTED_AT_ONCE,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=3 * _SECONDS_TO_FINISH,
        )
        super().__init__(settings)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has one number for this and for its own batches
            listener.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # twice a second
            drop_stalled(self._connections())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._dispatcher.stop()
        asyncio.get_running_loop().call_later(_SECONDS_TO_FINISH, self._drop_connections)
        await super().shutdown(sockets)
        await asyncio.to_thread(self._log.close)

    def _drop_connections(self) -> None:
        for connection in self._connections():
            connection.drop()

    def _connections(self) -> list[Connection]:
        return [each for each in self.server_state.connections if isinstance(each, Connection)]
