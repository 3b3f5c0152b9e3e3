"""The KV cache: one pool of cells for all sequences, told apart by the attention mask.

A layer's attention is then one node however many sequences a batch has, and a graph depends only
on sizes, not on whose tokens it runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import F16
from ggufsmith.graph.ops import Attention
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.base import CacheContents, Run
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Handle
from ggufsmith.runtime.backends.ggml.memory import Arena, download, upload

Cells = NDArray[np.int64]

# Attention reads whole strides of cells. CUDA's fastest kernels need that, and one graph then
# serves this many tokens in a row.
STRIDE = 256
_LARGEST_GROWTH = 4 * STRIDE
_NO_CELLS: Cells = np.empty(0, np.int64)
_HIDDEN = np.float16(-np.inf).view(np.uint16)


class LayerCache(NamedTuple):
    arena: Arena
    capacity: int
    keys: Handle  # F16 [capacity, kv_heads * head_width]
    values: Handle


class UnifiedCache:
    def __init__(self, homes: Mapping[Attention, Device], before_moving: Callable[[], None]):
        """`before_moving` must drop whatever points into `layers`."""
        self.layers: dict[Attention, LayerCache] = {}
        self.in_use = bool(homes)  # a graph without attention has no cache
        self.cells_needed = 0  # the most that were ever asked for, granted or not
        self._homes, self._before_moving = homes, before_moving
        self._cells: dict[int, Cells] = {}  # for each sequence, the cell of each position
        self._free = np.empty(0, np.bool_)

    def length(self, sequence: int) -> int:
        return len(self._cells.get(sequence, _NO_CELLS))

    def claim(self, run: Run) -> Cells:
        """Forget the sequence from the run's start on, and find cells for the run."""
        held = self._cells.get(run.sequence, _NO_CELLS)
        self._free[held[run.start :]] = True
        kept = self._cells[run.sequence] = held[: run.start]
        if (lacking := run.count - np.count_nonzero(self._free)) > 0:
            self._grow(int(lacking))
        new = np.flatnonzero(self._free)[: run.count]
        self._free[new] = False
        self._cells[run.sequence] = np.concatenate([kept, new])
        return new

    def release(self, sequence: int) -> None:
        self._free[self._cells.pop(sequence, _NO_CELLS)] = True

    def mask(self, runs: Sequence[Run], window: int | None) -> tuple[range, NDArray[np.uint16]]:
        """The span of cells that claimed runs can see, and F16 [tokens, span]: 0 or -inf."""
        oldest = [max(0, run.start - window + 1) if window else 0 for run in runs]
        seen = [self._cells[run.sequence][first:] for run, first in zip(runs, oldest, strict=True)]
        every = np.concatenate(seen)
        span = range(int(every.min()) // STRIDE * STRIDE, round_up(int(every.max()) + 1, STRIDE))
        hidden = []
        for run, first, cells in zip(runs, oldest, seen, strict=True):
            end = run.start + run.count
            keys = np.full(len(span), end, np.int32)  # others' cells lie in the future
            keys[cells - span.start] = np.arange(first, end)
            queries = np.arange(run.start, end, dtype=np.int32)[:, None]
            too_old = keys <= queries - window if window and window < end else False
            hidden.append((keys > queries) | too_old)
        return span, np.concatenate(hidden) * _HIDDEN

    def read(self, sequence: int, length: int) -> CacheContents:
        cells = self._cells.get(sequence, _NO_CELLS)[:length]
        contents: CacheContents = []
        for op in self._homes:
            first, around = self._download_around(op, cells)
            contents.append(around[:, cells - first])
        return contents

    def write(self, sequence: int, contents: CacheContents) -> None:
        cells = self.claim(Run(sequence, 0, contents[0].shape[1] if contents else 0))
        for op, kv in zip(self._homes, contents, strict=True) if len(cells) else ():
            first, around = self._download_around(op, cells)
            around[:, cells - first] = kv
            layer = self.layers[op]
            for tensor, rows in zip((layer.keys, layer.values), around, strict=True):
                upload(layer.arena.ggml, tensor, rows, first * rows[0].nbytes)

    def close(self) -> None:
        while self.layers:
            self.layers.popitem()[1].arena.close()

    def _download_around(self, op: Attention, cells: Cells) -> tuple[int, NDArray[np.float16]]:
        """The lowest of these cells, and the keys and values from there to the highest."""
        if not len(cells):
            return 0, np.empty((2, 0, op.k.width), np.float16)
        first, layer = int(cells.min()), self.layers[op]
        around = np.empty((2, int(cells.max()) + 1 - first, op.k.width), np.float16)
        for tensor, rows in zip((layer.keys, layer.values), around, strict=True):
            download(layer.arena.ggml, tensor, rows, first * rows[0].nbytes)
        return first, around

    def _grow(self, lacking: int) -> None:
        """Layer by layer, so that only one layer is ever held twice."""
        self._before_moving()
        old = len(self._free)
        capacity = old + round_up(max(lacking, min(old, _LARGEST_GROWTH)), STRIDE)
        self.cells_needed = max(self.cells_needed, capacity)
        for op, device in self._homes.items():
            previous = self.layers.get(op)
            if previous is None or previous.capacity < capacity:  # a failed try got this far
                self.layers[op] = _grown(previous, op, device, capacity)
                if previous:
                    previous.arena.close()
        self._free = np.concatenate([self._free, np.ones(capacity - old, np.bool_)])


def _grown(old: LayerCache | None, op: Attention, device: Device, capacity: int) -> LayerCache:
    ggml, width = device.ggml, op.k.width
    arena = Arena(ggml, 4)
    new = [arena.matrix(F16.id, capacity, width) for _ in range(2)]
    copies = [
        (source, ggml.view_2d(arena.context, target, width, old.capacity, 2 * width, 0))
        for source, target in zip((old.keys, old.values), new, strict=True)
    ] if old else []  # fmt: skip
    try:
        # Masked cells still enter sums with a share of 0, so they must not hold NaN.
        ggml.backend_buffer_clear(arena.allocate(device, device.buffer_type), 0)
    except BaseException:
        arena.close()
        raise
    for source, target in copies:
        ggml.backend_tensor_copy(source, target)
    return LayerCache(arena, capacity, *new)
