"""Matrix products whose bits do not depend on the number of threads.

BLAS rounds differently as it shares a product out. So here it gets one thread, and our own threads
share out tiles whose borders follow from the shapes alone.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import combinations_with_replacement, pairwise, product
from typing import TypeVar

import numpy as np

from ggufsmith.container import Floats

Item = TypeVar("Item")
Made = TypeVar("Made")

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)
_WORTH_SHARING = 1 << 24  # multiply-adds


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        _pool.set(pool)
        try:
            yield
        finally:
            _pool.set(None)


def each(function: Callable[[Item], Made], items: Iterable[Item]) -> list[Made]:
    """On the threads. Whatever `function` multiplies stays on its own."""
    pool = _pool.get()
    return list((pool.map if pool else map)(function, items))


def multiply(a: Floats, b: Floats) -> Floats:
    if a.size * b.shape[1] < _WORTH_SHARING:
        return a @ b
    out = np.empty((len(a), b.shape[1]), np.float32)
    tiles = product(_parts(len(a), 256), _parts(b.shape[1], 1024 if len(a) > 256 else 128))
    each(lambda tile: np.matmul(a[tile[0]], b[:, tile[1]], out=out[tile]), tiles)
    return out


def add_covariance(total: Floats, x: Floats) -> None:
    """total += x' x"""

    def add(tile: tuple[slice, ...]) -> None:
        part = x[:, tile[0]].T @ x[:, tile[1]]
        total[tile] += part
        if tile[0] != tile[1]:
            total[tile[::-1]] += part.T

    each(add, combinations_with_replacement(_parts(len(total), 512), 2))


def upper_factors(matrix: Floats) -> tuple[Floats, Floats]:
    """The upper triangle U with U U' = `matrix`, which is used up; and U's inverse. By halves."""
    if len(matrix) <= 128:
        factor = np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
        return factor.copy(), np.triu(np.linalg.inv(factor)).astype(np.float32)
    factor, inverse = np.zeros_like(matrix), np.zeros_like(matrix)
    first, last = slice(len(matrix) // 2), slice(len(matrix) // 2, None)
    factor[last, last], inverse[last, last] = upper_factors(matrix[last, last])
    factor[first, last] = corner = multiply(matrix[first, last], inverse[last, last].T)
    matrix[first, first] -= multiply(corner, corner.T)
    factor[first, first], inverse[first, first] = upper_factors(matrix[first, first])
    inverse[first, last] = -multiply(multiply(inverse[first, first], corner), inverse[last, last])
    return factor, inverse


def _parts(length: int, most: int) -> list[slice]:
    count = -(-length // most)
    return [slice(*ends) for ends in pairwise(length * i // count for i in range(count + 1))]
