"""One sequence's keys and values, in the layout of `struct cache` in program.h."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import Error
from ggufsmith.graph.ops import REWIND, Attention
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.base import CacheContents
from ggufsmith.runtime.backends.cpu.memory import allocate

Halves = NDArray[np.float16]
_LARGEST = float(np.finfo(np.float16).max)


class _Panels:
    """Position p lies at p % capacity, so the cache of a window is a ring."""

    def __init__(self, op: Attention, capacity: int, panel: int) -> None:
        self.op, self.capacity, self.panel = op, capacity, panel
        heads, panels, padded = op.kv_heads, capacity // panel, round_up(op.head_width, panel)
        key_count = heads * capacity * op.head_width
        data = allocate(2 * (key_count + heads * capacity * padded)).view(np.float16)
        self.keys: Halves = data[:key_count].reshape(heads, panels, op.head_width, panel)
        self.values: Halves = data[key_count:].reshape(heads, padded // panel, capacity, panel)

    def grown(self, capacity: int, length: int) -> "_Panels":
        """With what it holds of the first `length` positions."""
        larger, panel = _Panels(self.op, capacity, self.panel), self.panel
        start, stop = max(0, length - self.capacity) // panel * panel, round_up(length, panel)
        while self.capacity and start < stop:  # as far as neither of the two wraps
            old, new = start % self.capacity, start % capacity
            count = min(stop - start, self.capacity - old, capacity - new)
            keys = self.keys[:, old // panel : (old + count) // panel]
            larger.keys[:, new // panel : (new + count) // panel] = keys
            larger.values[:, :, new : new + count] = self.values[:, :, old : old + count]
            start += count
        return larger

    def read(self, first: int, length: int) -> Halves:
        heads, width = self.op.kv_heads, self.op.head_width
        slots = np.arange(first, length) % max(1, self.capacity)
        keys = self.keys[:, slots // self.panel, :, slots % self.panel]
        values = self.values[:, :, slots].transpose(2, 0, 1, 3)
        values = values.reshape(len(slots), heads, round_up(width, self.panel))[..., :width]
        return np.stack([keys, values]).reshape(2, len(slots), heads * width)

    def write(self, contents: NDArray[np.floating], length: int) -> None:
        heads, width, count = self.op.kv_heads, self.op.head_width, contents.shape[1]
        if contents.dtype != np.float16:
            contents = contents.clip(-_LARGEST, _LARGEST)
        keys, values = contents.reshape(2, count, heads, width)
        slots = np.arange(length - count, length) % max(1, self.capacity)
        self.keys[:, slots // self.panel, :, slots % self.panel] = keys
        for index, first in enumerate(range(0, width, self.panel)):
            columns = values[..., first : first + self.panel].swapaxes(0, 1)
            self.values[:, index][:, slots, : columns.shape[-1]] = columns


class PanelCache:
    def __init__(self, attentions: Sequence[Attention], panel: int) -> None:
        self.length = 0
        self.places = np.zeros((len(attentions), 2), np.uintp)  # each a `struct cache`
        self._layers = [_Panels(op, 0, panel) for op in attentions]

    def reserve(self, count: int) -> None:
        """For a step of `count` more positions."""
        self._make_room(self.length + count, max(count, REWIND))

    def read(self, firsts: list[int], length: int) -> CacheContents:
        if not 0 <= length <= self.length:
            raise Error(f"cannot read {length} positions of a sequence that holds {self.length}")
        return [layer.read(at, length) for layer, at in zip(self._layers, firsts, strict=True)]

    def write(self, contents: CacheContents, length: int) -> None:
        self._make_room(length, REWIND)
        for layer, each in zip(self._layers, contents, strict=True):
            layer.write(each, length)
        self.length = length

    def _make_room(self, length: int, queries: int) -> None:
        """For all that the last `queries` of `length` positions see. Layer by layer, so that
        growing needs room for only one more of them."""
        # Contexts are mostly powers of two, and room past one would never be used.
        roomy = min(length + length // 4, 1 << (length - 1).bit_length())
        for index, layer in enumerate(self._layers):
            ring = layer.op.window - 1 + queries if layer.op.window else roomy
            if layer.capacity < min(ring, length):
                capacity = round_up(min(ring, roomy), 128)
                larger = layer.grown(capacity, self.length)
                self.places[index] = larger.keys.ctypes.data, capacity
                self._layers[index] = larger
