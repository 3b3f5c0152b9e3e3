"""A worker process that ends with the batch.

One from `multiprocessing` would import the caller's script again, and so run it again unless it
asks whether it is `__main__`.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
# Ctrl-C reaches the whole process group, and is for the batch to act on.
_PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from {__name__} import serve
serve(int(sys.argv[1]))
"""


class WorkerProcess:
    """Makes one call at a time."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._waiter: threading.Thread | None = None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """The future raises if the process is lost."""
        future = Future[T]()

        def wait() -> None:
            try:
                self._connection.send((function, arguments))
                future.set_result(self._connection.recv())
            except Exception as error:
                self._process.kill()
                self._process.wait()
                future.set_exception(error)

        self._waiter = threading.Thread(target=wait, daemon=True)
        self._waiter.start()
        return future

    def close(self) -> None:
        """No output is ever half there, so a busy one is not waited for."""
        self._process.kill()
        self._process.wait()
        if self._waiter:
            self._waiter.join()
        self._connection.close()


def serve(descriptor: int) -> None:
    """The pipe closes when the batch ends, even by a kill."""
    os.set_inheritable(descriptor, False)
    connection, calls = Connection(descriptor), SimpleQueue[Any]()

    def listen() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    calls.put(connection.recv())
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, arguments = calls.get()
        result = function(*arguments)
        with suppress(OSError):
            connection.send(result)
