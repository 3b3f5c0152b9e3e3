"""Large matrix products: on a GPU through torch, or else on threads.

BLAS rounds differently as it shares a product out. So here it gets one thread, and our own threads
share out tiles whose borders follow from the shapes alone. The bits then do not depend on how many
threads there are.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import combinations_with_replacement, pairwise, product
from typing import Any, TypeVar

import numpy as np

from ggufsmith.container import Floats

Item = TypeVar("Item")
Made = TypeVar("Made")

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)
_device: ContextVar[Any] = ContextVar("device", default=None)  # torch's
_WORTH_SHARING = 1 << 24  # multiply-adds
_WORTH_SENDING = 256  # multiply-adds for each float that goes to a GPU or comes back
_SMALLEST_ON_GPU = 1024  # width of a covariance


@contextmanager
def computing_on(threads: int, device: Any = None) -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        _pool.set(pool)
        _device.set(device)
        try:
            yield
        finally:
            pool.shutdown(cancel_futures=True)
            _pool.set(None)
            _device.set(None)


def each(function: Callable[[Item], Made], items: Iterable[Item]) -> list[Made]:
    """On the threads. Whatever `function` multiplies stays on its own."""
    pool, items = _pool.get(), list(items)
    return list((pool.map if pool and len(items) > 1 else map)(function, items))


def multiply(a: Floats, b: Floats) -> Floats:
    work, size = a.size * b.shape[1], len(a) * b.shape[1]
    if _device.get() and work >= _WORTH_SENDING * (a.size + b.size + size):
        return (_sent(a) @ _sent(b)).cpu().numpy()
    if work < _WORTH_SHARING:
        return a @ b
    out = np.empty((len(a), b.shape[1]), np.float32)
    tiles = product(parts(len(a), 512), parts(b.shape[1], 512 if len(a) > 256 else 128))
    each(lambda tile: np.matmul(a[tile[0]], b[:, tile[1]], out=out[tile]), tiles)
    return out


class Covariance:
    """A sum of x' x, of which only the upper triangle is worked out."""

    def __init__(self, width: int) -> None:
        self._total: Any = np.zeros((width, width), np.float32)
        if _device.get() and width >= _SMALLEST_ON_GPU:
            self._total = _sent(self._total[0]).new_zeros(width, width)

    def add(self, x: Floats) -> None:
        def add_tile(tile: tuple[slice, ...]) -> None:
            self._total[tile] += x[:, tile[0]].T @ x[:, tile[1]]

        if isinstance(self._total, np.ndarray):
            each(add_tile, combinations_with_replacement(parts(x.shape[1], 512), 2))
        else:
            sent = _sent(x)
            self._total.addmm_(sent.T, sent)

    @property
    def upper(self) -> Floats:
        """What lies below the diagonal means nothing."""
        if not isinstance(self._total, np.ndarray):
            self._total = self._total.cpu().numpy()
        return self._total


class Factor:
    """The upper triangle U with U U' = a covariance, in panels of `step` columns."""

    def __init__(self, upper: Floats, step: int) -> None:
        """U is written over `upper`."""
        self.upper = upper
        self.panels = [slice(i, min(i + step, len(upper))) for i in range(0, len(upper), step)]
        self.inverses: list[Floats] = []  # of the squares on the diagonal
        for panel in reversed(self.panels):
            above, columns = slice(panel.start), upper[: panel.stop, panel]
            columns -= multiply(upper[: panel.stop, panel.stop :], upper[panel, panel.stop :].T)
            square = np.linalg.cholesky(upper[panel, panel][::-1, ::-1].astype(float))[::-1, ::-1]
            self.inverses.insert(0, np.triu(np.linalg.inv(square)).astype(np.float32))
            upper[panel, panel] = square
            upper[above, panel] = multiply(upper[above, panel], self.inverses[0].T)

    def costs(self, span: int) -> Floats:
        """Of a squared error in each column, once the later runs of `span` have made up for it."""
        if span == 1:
            return np.square(np.diag(self.upper))
        runs = (slice(i, i + span) for i in range(0, len(self.upper), span))
        return np.concatenate([np.square(self.upper[run, run]).sum(1) for run in runs])


def parts(length: int, most: int) -> list[slice]:
    count = max(1, -(-length // most))
    return [slice(*ends) for ends in pairwise(length * i // count for i in range(count + 1))]


def _sent(x: Floats) -> Any:
    import torch

    return torch.from_numpy(np.require(x, requirements="W")).to(_device.get())
