"""Keeps what every block of rows of one tensor needs, while threads work through that tensor."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# One for all, since a remembered function may read a tensor that calls another.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def remembering(count: int) -> Callable[[Function], Function]:
    """`lru_cache` for a function whose first argument is a tensor, with two differences.

    Threads that miss together wait for one result, so memory does not grow with them. And the
    tensor is not kept alive, or its file would hold its disk space after it is deleted.
    """

    def decorate(compute: Function) -> Function:
        cached = functools.lru_cache(count)(lambda tensor, *rest: compute(tensor(), *rest))

        @functools.wraps(compute)
        def remembered(tensor: Any, *rest: Any) -> Any:
            with _lock:
                return cached(weakref.ref(tensor), *rest)

        return cast(Function, remembered)

    return decorate
