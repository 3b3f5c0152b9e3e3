"""Keeps the package usable in the child of a `fork()`, where only the forking thread lives on."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ggufsmith.errors import Error

Owner = TypeVar("Owner")

_repairs: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_locks: weakref.WeakSet["TurnLock"] = weakref.WeakSet()
_forking = threading.RLock()  # held across a fork, and to add to `_locks`
_held: list["TurnLock"] = []
_survivor: int | None = None


class TurnLock:
    """Threads hold it in turns, and so does a fork: a child never finds the work half done.

    Whoever holds one must not make another, or wait for another.
    """

    def __init__(self) -> None:
        self._renew()
        self._holder: int | None = None
        with _forking:
            _locks.add(self)

    @contextmanager
    def held(self) -> Iterator[None]:
        if self._holder == threading.get_ident():
            cause = "a signal handler called into ggufsmith in the middle of its own thread's call"
            raise Error(cause, "raise an exception there, and make the call where that is caught")
        # A bare lock would go straight back to the thread that has just released it.
        with self._queue_head, self._turn:
            pass
        with self._turn:
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = None

    def _renew(self) -> None:
        # Reentrant, for a signal handler that forks in the middle of its own thread's turn.
        self._queue_head, self._turn = threading.RLock(), threading.RLock()

    def _take(self) -> None:
        if not self._turn.acquire(blocking=False):
            with self._queue_head:
                self._turn.acquire()


def after_fork(owner: Owner, repair: Callable[[Owner], None]) -> None:
    """Call `repair(owner)` in each child, for as long as `owner` lives. One for each owner."""
    _repairs[owner] = repair


def survived_a_fork() -> bool:
    """Whether this thread began in another process, so that its thread pools have no threads."""
    return threading.get_ident() == _survivor


def _before() -> None:
    _forking.acquire()
    for lock in list(_locks):
        while not _held or _held[-1] is not lock:
            with suppress(BaseException):  # Python would drop it too, but then fork at once
                lock._take()
                _held.append(lock)


def _in_parent() -> None:
    while _held:
        _held.pop()._turn.release()
    _forking.release()


def _in_child() -> None:
    global _forking, _survivor
    _forking, _survivor = threading.RLock(), threading.get_ident()
    while _held:
        _held.pop()._renew()
    if sys.version_info < (3, 12):
        _unlock_cached_properties()
    for owner, repair in list(_repairs.items()):
        repair(owner)


def _unlock_cached_properties() -> None:
    """Python 3.11 gives each one a lock, which all instances of its class share."""
    ours = [vars(each) for name, each in sys.modules.items() if name.startswith(f"{__package__}.")]
    for cls in (value for names in ours for value in names.values() if isinstance(value, type)):
        for member in vars(cls).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
