"""One sequence's keys and values, in the layout of `struct cache` in program.h."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import Error
from ggufsmith.graph.ops import REWIND, Attention
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.base import CacheContents
from ggufsmith.runtime.backends.blocks import BLOCK, BLOCK_WIDTH, Blocks, block_count, padded_width
from ggufsmith.runtime.backends.cpu.memory import allocate

Halves = NDArray[np.float16]
Slots = NDArray[np.integer]
_SIDE, _PAIRS = BLOCK_WIDTH, BLOCK_WIDTH // 2
_SQUARE = np.dtype([("scales", np.float16, _SIDE), ("codes", np.int8, (_PAIRS, _SIDE, 2))])


class _LayerSlots(ABC):
    """One attention's. Position p lies in slot p % capacity, so the cache of a window is a ring."""

    address: int

    def __init__(self, op: Attention, capacity: int, unit: int) -> None:
        """`unit` positions lie together."""
        self.op, self.capacity, self.unit = op, capacity, unit

    def grown(self, capacity: int, length: int) -> Self:
        """With what it holds of the first `length` positions."""
        larger, unit = type(self)(self.op, capacity, self.unit), self.unit
        start, stop = max(0, length - self.capacity) // unit, round_up(length, unit) // unit
        while self.capacity and start < stop:  # as far as neither of the two wraps
            old, new = start % (self.capacity // unit), start % (capacity // unit)
            count = min(stop - start, self.capacity // unit - old, capacity // unit - new)
            for source, target in zip(self._by_unit(), larger._by_unit(), strict=True):
                target[:, new : new + count] = source[:, old : old + count]
            start += count
        return larger

    def slots(self, first: int, length: int) -> Slots:
        return np.arange(first, length) % max(1, self.capacity)

    @abstractmethod
    def read(self, slots: Slots) -> NDArray[Any]: ...

    @abstractmethod
    def write(self, slots: Slots, contents: NDArray[Any]) -> None: ...

    @abstractmethod
    def _by_unit(self) -> list[NDArray[Any]]:
        """Views of all that it holds, whose second axis counts units."""


class _Panels(_LayerSlots):
    def __init__(self, op: Attention, capacity: int, panel: int) -> None:
        super().__init__(op, capacity, panel)
        heads, panels, padded = op.kv_heads, capacity // panel, round_up(op.head_width, panel)
        key_count = heads * capacity * op.head_width
        data = allocate(2 * (key_count + heads * capacity * padded)).view(np.float16)
        self.address = data.ctypes.data
        self.keys: Halves = data[:key_count].reshape(heads, panels, op.head_width, panel)
        self.values: Halves = data[key_count:].reshape(heads, padded // panel, capacity, panel)

    def read(self, slots: Slots) -> Halves:
        heads, width, panel = self.op.kv_heads, self.op.head_width, self.unit
        keys = self.keys[:, slots // panel, :, slots % panel]
        values = self.values[:, :, slots].transpose(2, 0, 1, 3)
        values = values.reshape(len(slots), heads, round_up(width, panel))[..., :width]
        return np.stack([keys, values]).reshape(2, len(slots), heads * width)

    def write(self, slots: Slots, contents: Halves) -> None:
        heads, width, panel = self.op.kv_heads, self.op.head_width, self.unit
        keys, values = contents.reshape(2, len(slots), heads, width)
        self.keys[:, slots // panel, :, slots % panel] = keys
        for index, first in enumerate(range(0, width, panel)):
            columns = values[..., first : first + panel].swapaxes(0, 1)
            self.values[:, index][:, slots, : columns.shape[-1]] = columns

    def _by_unit(self) -> list[NDArray[Any]]:
        heads, panels, _, panel = self.values.shape
        return [self.keys, self.values.reshape(heads * panels, -1, panel * panel)]


class _Squares(_LayerSlots):
    def __init__(self, op: Attention, capacity: int, side: int) -> None:
        super().__init__(op, capacity, side)
        shape = 2, op.kv_heads, capacity // side, padded_width(op) // side
        self._data = allocate(math.prod(shape) * _SQUARE.itemsize)
        self.address = self._data.ctypes.data
        squares = self._data.view(_SQUARE).reshape(shape)
        keys, values = squares["codes"]
        self._scales = squares["scales"].transpose(0, 2, 4, 1, 3)  # [2, record, place, head, block]
        self._keys = keys.transpose(1, 4, 0, 2, 5, 3)  # [record, place, head, block, half, pair]
        self._values = values.transpose(
            1, 5, 3, 0, 2, 4
        )  # [record, half, pair, head, block, column]

    def read(self, slots: Slots) -> Blocks:
        records, places = np.divmod(slots, _SIDE)
        blocks = np.empty((2, len(slots), *self._scales.shape[-2:]), BLOCK)
        keys, values = blocks["codes"]
        blocks["scale"] = self._scales[:, records, places]
        keys[:] = self._keys[records, places].reshape(keys.shape)
        values[:] = self._values[records, *np.divmod(places, _PAIRS)]
        return blocks.reshape(2, len(slots), block_count(self.op))

    def write(self, slots: Slots, contents: Blocks) -> None:
        records, places = np.divmod(slots, _SIDE)
        blocks = contents.reshape(2, len(slots), *self._scales.shape[-2:])
        keys, values = blocks["codes"]
        self._scales[:, records, places] = blocks["scale"]
        self._keys[records, places] = keys.reshape(*keys.shape[:-1], 2, _PAIRS)
        self._values[records, *np.divmod(places, _PAIRS)] = values

    def _by_unit(self) -> list[NDArray[Any]]:
        return [self._data.reshape(2 * self.op.kv_heads, self.capacity // self.unit, -1)]


class PanelCache:
    def __init__(
        self,
        attentions: Sequence[Attention],
        panel: int,
        in_blocks: Collection[Attention],
        context: int | None = None,
    ) -> None:
        self.length, self._context = 0, context
        self.places = np.zeros((len(attentions), 2), np.uintp)  # each a `struct cache`
        self._layers = [
            _Squares(op, 0, _SIDE) if op in in_blocks else _Panels(op, 0, panel)
            for op in attentions
        ]

    def reserve(self, count: int) -> None:
        """For a step of `count` more positions."""
        self._make_room(self.length + count, max(count, REWIND))

    def read(self, firsts: list[int], length: int) -> CacheContents:
        if not 0 <= length <= self.length:
            raise Error(f"cannot read {length} positions of a sequence that holds {self.length}")
        layers = zip(self._layers, firsts, strict=True)
        return [layer.read(layer.slots(first, length)) for layer, first in layers]

    def write(self, contents: CacheContents, length: int) -> None:
        self._make_room(length, REWIND)
        for layer, each in zip(self._layers, contents, strict=True):
            layer.write(layer.slots(length - each.shape[1], length), each)
        self.length = length

    def _make_room(self, length: int, queries: int) -> None:
        """For all that the last `queries` of `length` positions see. Layer by layer, so that
        growing needs room for only one more of them."""
        # Contexts are mostly powers of two, and room past one would never be used.
        end = max(length, self._context) if self._context else 1 << (length - 1).bit_length()
        roomy = min(length + length // 4, end)
        for index, layer in enumerate(self._layers):
            if layer.capacity < _capacity(layer.op, length, queries):
                larger = layer.grown(_capacity(layer.op, roomy, queries), self.length)
                self.places[index] = larger.address, larger.capacity
                self._layers[index] = larger


def full_cache_bytes(op: Attention, context: int, queries: int, panel: int, in_blocks: bool) -> int:
    """Of one attention at the end of a known context, after steps of up to `queries` tokens."""
    if in_blocks:
        row_bytes = 2 * block_count(op) * BLOCK.itemsize
    else:
        row_bytes = 2 * op.kv_heads * (op.head_width + round_up(op.head_width, panel))
    return _capacity(op, context, queries) * row_bytes


def _capacity(op: Attention, length: int, queries: int) -> int:
    return round_up(min(length, op.window - 1 + queries if op.window else length), 128)
