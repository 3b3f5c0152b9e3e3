"""The KV cache: for each window, one pool of cells for all sequences, told apart by the mask.

A layer's attention is then one node however many sequences a batch has, and a graph depends only
on sizes, not on whose tokens it runs. A window's pool frees the cells that fall out of its ring.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container.types import F16, Q8_0, TensorType
from ggufsmith.graph.ops import REWIND, Attention
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.base import CacheContents, Run
from ggufsmith.runtime.backends.blocks import BLOCK
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Handle
from ggufsmith.runtime.backends.ggml.memory import Arena, download, enlarged, upload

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
    type: TensorType
    keys: Handle  # [capacity, kv_heads * head_width]
    values: Handle


class _Held(NamedTuple):
    first: int = 0  # position
    cells: Cells = _NO_CELLS  # of each position from there on

    @property
    def length(self) -> int:
        return self.first + len(self.cells)

    def between(self, start: int, stop: int) -> "_Held":
        start = max(start, self.first)
        return _Held(start, self.cells[start - self.first : max(0, stop - self.first)])


class Cache:
    def __init__(
        self,
        homes: Mapping[Attention, Device],
        in_blocks: Collection[Attention],
        before_moving: Callable[[], None],
    ):
        """`before_moving` must drop whatever points into a pool's `layers`."""
        self._attentions = list(homes)
        types = {op: Q8_0 if op in in_blocks else F16 for op in homes}
        self.pools = {
            window: Pool(
                {op: homes[op] for op in homes if op.window == window}, types, before_moving
            )
            for window in dict.fromkeys(op.window for op in homes)
        }

    @property
    def cells_needed(self) -> int:
        return max((pool.cells_needed for pool in self.pools.values()), default=0)

    def length(self, sequence: int) -> int:
        return min(pool.held(sequence).length for pool in self.pools.values())

    def read(self, sequence: int, firsts: list[int], length: int) -> CacheContents:
        layers = zip(self._attentions, firsts, strict=True)
        return [self.pools[op.window].read(op, sequence, first, length) for op, first in layers]

    def write(self, sequence: int, contents: CacheContents, length: int) -> None:
        by_op = dict(zip(self._attentions, contents, strict=True))
        for pool in self.pools.values():
            pool.write(sequence, by_op, length)

    def release(self, sequence: int) -> None:
        for pool in self.pools.values():
            pool.release(sequence)

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()


class Pool:
    """Of the attentions that have one window, or none."""

    def __init__(
        self,
        homes: Mapping[Attention, Device],
        types: Mapping[Attention, TensorType],
        before_moving: Callable[[], None],
    ):
        self.layers: dict[Attention, LayerCache] = {}
        self.cells_needed = 0  # the most that were ever asked for, granted or not
        self._homes, self._types, self._before_moving = homes, types, before_moving
        self._any = next(iter(homes))
        self._held: dict[int, _Held] = {}
        self._free = np.empty(0, np.bool_)

    def held(self, sequence: int) -> _Held:
        return self._held.get(sequence, _Held())

    def claim(self, run: Run) -> Cells:
        """Forget the sequence from the run's start on, and find cells for the run."""
        held = self.held(run.sequence)
        oldest = self._any.oldest_seen(min(run.start, run.start + run.count - REWIND))
        kept = held.between(oldest, run.start) if run.start else _Held()
        self._free[held.cells] = True
        self._free[kept.cells] = False
        self._held[run.sequence] = kept
        return self._extend(run.sequence, run.count)

    def release(self, sequence: int) -> None:
        self._free[self._held.pop(sequence, _Held()).cells] = True

    def mask(self, runs: Sequence[Run]) -> tuple[range, NDArray[np.uint16]]:
        """The span of cells that claimed runs can see, and F16 [tokens, span]: 0 or -inf."""
        window = self._any.window
        seen = [
            self._held[sequence].between(self._any.oldest_seen(start), start + count)
            for sequence, start, count in runs
        ]
        every = np.concatenate([cells for _, cells in seen])
        span = range(int(every.min()) // STRIDE * STRIDE, round_up(int(every.max()) + 1, STRIDE))
        mask = unfilled = np.empty((sum(run.count for run in runs), len(span)), np.uint16)
        for run, (first, cells) in zip(runs, seen, strict=True):
            end = run.start + run.count
            keys = np.full(len(span), end, np.int32)  # others' cells lie in the future
            keys[cells - span.start] = np.arange(first, end)
            queries = np.arange(run.start, end, dtype=np.int32)[:, None]
            if not self._any.causal:  # each sees what the last one does
                queries[:] = end - 1
            rows, unfilled = unfilled[: run.count], unfilled[run.count :]
            rows[:] = (keys >= end) * _HIDDEN
            # Only for these cells does the answer differ among the run's tokens.
            is_new = (keys > queries[0]) & (keys < end)
            is_old = keys <= end - 1 - window if window else False
            if len(varying := np.flatnonzero(is_new | is_old)):
                columns = slice(varying[0], varying[-1] + 1)
                hidden = keys[columns] > queries
                if window and window < end:
                    hidden |= keys[columns] <= queries - window
                np.multiply(hidden, _HIDDEN, out=rows[:, columns])
        return span, mask

    def read(self, op: Attention, sequence: int, start: int, stop: int) -> NDArray[Any]:
        cells = self.held(sequence).between(start, stop).cells
        first, around = self._download_around(op, cells)
        return around[:, cells - first]

    def write(self, sequence: int, contents: Mapping[Attention, NDArray[Any]], length: int) -> None:
        count = min(contents[op].shape[1] for op in self._homes)
        self.release(sequence)
        self._held[sequence] = _Held(length - count)
        cells = self._extend(sequence, count)
        for op in self._homes if count else ():
            first, around = self._download_around(op, cells)
            around[:, cells - first] = contents[op][:, -count:]
            layer = self.layers[op]
            for tensor, rows in zip((layer.keys, layer.values), around, strict=True):
                upload(layer.arena.ggml, tensor, rows, first * rows[0].nbytes)

    def close(self) -> None:
        while self.layers:
            self.layers.popitem()[1].arena.close()

    def _extend(self, sequence: int, count: int) -> Cells:
        if (lacking := count - np.count_nonzero(self._free)) > 0:
            self._grow(int(lacking))
        new, (first, cells) = np.flatnonzero(self._free)[:count], self._held[sequence]
        self._free[new] = False
        self._held[sequence] = _Held(first, np.concatenate([cells, new]))
        return new

    def _download_around(self, op: Attention, cells: Cells) -> tuple[int, NDArray[Any]]:
        """The lowest of these cells, and the keys and values from there to the highest."""
        type = self._types[op]
        width, dtype = op.k.width // type.block_weights, BLOCK if type == Q8_0 else np.float16
        if not len(cells):
            return 0, np.empty((2, 0, width), dtype)
        first, layer = int(cells.min()), self.layers[op]
        around = np.empty((2, int(cells.max()) + 1 - first, width), dtype)
        for tensor, rows in zip((layer.keys, layer.values), around, strict=True):
            download(layer.arena.ggml, tensor, rows, first * rows[0].nbytes)
        return first, around

    def _grow(self, lacking: int) -> None:
        """Layer by layer, so that only one layer is ever held twice."""
        self._before_moving()
        old = len(self._free)
        capacity = old + round_up(max(lacking, min(old, _LARGEST_GROWTH)), STRIDE)
        if self._any.window:  # no more than the sequences' rings can fill
            rings = len(self._held) * (self._any.window + REWIND)
            capacity = min(capacity, round_up(max(rings, old + lacking), STRIDE))
        self.cells_needed = max(self.cells_needed, capacity)
        for op, device in self._homes.items():
            previous = self.layers.get(op)
            if previous is None or previous.capacity < capacity:  # a failed try got this far
                # Masked cells still enter sums with a share of 0, so they must not hold NaN.
                kept = (previous.keys, previous.values) if previous else (None, None)
                arena, new = enlarged(kept, self._types[op], capacity, op.k.width, device)
                self.layers[op] = LayerCache(arena, capacity, self._types[op], *new)
                if previous:
                    previous.arena.close()
        self._free = np.concatenate([self._free, np.ones(capacity - old, np.bool_)])
