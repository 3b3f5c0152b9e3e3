"""Memory for weights, caches and activations."""

import contextlib
import mmap
from collections.abc import Iterator

import numpy as np

from ggufsmith.container import Bytes
from ggufsmith.errors import Error

LINE_BYTES = 64


def allocate(size: int) -> Bytes:
    """Page-aligned zeros, resident only once touched, and returned to the system when dropped."""
    try:
        pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages on request
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


@contextlib.contextmanager
def needing_memory(purpose: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Error(f"not enough memory for {purpose}", way_out) from None
