"""Lets Ctrl-C end a long computation on ggml's CPU device."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from ctypes import c_void_p
from typing import TypeVar

from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Handle

Made = TypeVar("Made")


class Interrupter:
    """Between nodes, ggml asks a callback whether to stop. Ours is C's `strlen`, on a string that
    is empty until then: a Python callback would swallow the KeyboardInterrupt."""

    def __init__(self, cpu: Device, stream: Handle) -> None:
        self._flag = ctypes.create_string_buffer(2)
        setter = cpu.ggml.extension(cpu.handle, "set_abort_callback", None, *[c_void_p] * 3)
        self.works = bool(setter)
        if setter:
            setter(stream, ctypes.cast(ctypes.CDLL(None).strlen, c_void_p), self._flag)

    def run(self, compute: Callable[[], Made]) -> Made:
        """On a thread of its own, so that the caller's is free for signals.

        The thread is not kept: with two teams of threads alive, OpenMP stops spinning in both.
        """
        outcome: Future[Made] = Future()

        def work() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(compute())
                except BaseException as error:
                    outcome.set_exception(error)

        try:
            threading.Thread(target=work).start()
            return outcome.result()
        finally:
            if not outcome.cancel():  # it has begun, and must end before anything else does
                self._flag.value = b"!"
                while not outcome.done():
                    with suppress(KeyboardInterrupt):
                        wait([outcome])
                self._flag.value = b""
