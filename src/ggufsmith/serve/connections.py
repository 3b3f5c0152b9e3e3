"""Closes the connections that hold the server's descriptors and memory for nothing."""

import asyncio
import itertools
import resource
import socket
import time
from collections.abc import Collection
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

TASKS = "tasks"  # where a request's state has its sequences
SILENT_SECONDS = 15.0  # for a request to start, or to go on
UNREAD_SECONDS = 30.0  # for a client to take any of what it is sent
# TCP shows that only every 64 kB or so. A finished answer holds no place, and may wait longer.
PATIENCE = 20
MOST_WAITED_FOR = 64  # finished answers
LEAST_BYTES_A_SECOND = 8000  # of a request, once SILENT_SECONDS have passed
MOST_CONNECTIONS = 4096
ACCEPTED_AT_ONCE = 16
# For the process's files, and for connections that are accepted and not yet counted, or closing.
_SPARE_DESCRIPTORS = 64 + 4 * ACCEPTED_AT_ONCE
_MOST_UNSENT = 1 << 17  # bytes in the kernel, which would hide a client's pace behind megabytes
_READ_AT_ONCE = 1 << 14  # bytes; as chunks of one byte, they take 20 ms to parse
_MOST_EARLY = 1 << 16  # bytes of later requests, which arrive while one is being answered


def connection_limit() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files == resource.RLIM_INFINITY:
        return MOST_CONNECTIONS
    return min(MOST_CONNECTIONS, max(files // 4, files - _SPARE_DESCRIPTORS))


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """Knows how long it has been waiting for its client."""

    _received: int  # bytes of the request that is on its way

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(OSError, AttributeError):  # not every system has it
            option = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT
            transport.get_extra_info("socket").setsockopt(*option, _MOST_UNSENT)
        self._expect_request()
        self._early = b""
        self._unsent, self._read_at = 0, time.monotonic()
        if len(self.connections) > connection_limit():
            _make_room(self.connections)  # type: ignore[arg-type]

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(_READ_AT_ONCE)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))
        self._buffer = bytearray()

    def data_received(self, data: bytes) -> None:
        """Given early bytes, uvicorn would stop reading, and miss that the client goes."""
        if not self._has_work:
            self._received += len(data)
            self.heard_at = time.monotonic()
            super().data_received(data)
        elif len(self._early) < _MOST_EARLY:
            self._early += data
        else:
            self.cycle.keep_alive = False

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()
        if self._early and not (self._has_work or self.transport.is_closing()):
            early, self._early = self._early, b""
            self.data_received(early)

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    @property
    def _has_work(self) -> bool:
        return bool(self.cycle) and not (self.cycle.response_complete or self.cycle.more_body)

    @property
    def awaits_request(self) -> bool:
        return not (self._has_work or self.transport.get_write_buffer_size())

    @property
    def is_only_unread(self) -> bool:
        """Whether its client is behind with an answer that the model has finished."""
        if not self.transport.get_write_buffer_size():
            return False
        return all(task.done for task in (self.scope or {}).get("state", {}).get(TASKS, ()))

    def drop_if_stalled(self, patient: bool) -> None:
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not self._unsent or unsent < self._unsent:
            self._read_at = now
        self._unsent = unsent
        if not self.awaits_request:
            self._expect_request()
        paced = self._asked_at + self._received / LEAST_BYTES_A_SECOND
        is_unread = now - self._read_at > UNREAD_SECONDS * (PATIENCE if patient else 1)
        if is_unread or now - min(self.heard_at, paced) > SILENT_SECONDS:
            self.drop()

    def drop(self) -> None:
        """The request that it carries, if any, hears that its client has gone."""
        self.connections.discard(self)
        self.transport.abort()

    def _expect_request(self) -> None:
        self._asked_at = self.heard_at = time.monotonic()
        self._received = 0


def drop_stalled(connections: Collection[Connection]) -> None:
    unread = (connection for connection in connections if connection.is_only_unread)
    waited_for = set(itertools.islice(unread, MOST_WAITED_FOR))
    for connection in connections:
        connection.drop_if_stalled(patient=connection in waited_for)


def _make_room(connections: Collection[Connection]) -> None:
    """Drop those that have been silent for longest; a few, so that a flood needs few searches."""
    idle = sorted((c for c in connections if c.awaits_request), key=lambda c: c.heard_at)
    for connection in idle[: 1 + len(idle) // 32]:
        connection.drop()
