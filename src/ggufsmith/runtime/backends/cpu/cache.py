"""One sequence's keys and values, in the layout of `struct run` in program.h."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import Error
from ggufsmith.graph.ops import Attention
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.base import CacheContents
from ggufsmith.runtime.backends.cpu.memory import allocate

Halves = NDArray[np.float16]
_LARGEST = float(np.finfo(np.float16).max)


class _Panels:
    def __init__(self, op: Attention, capacity: int, panel: int) -> None:
        self.op, self.panel = op, panel
        key_shape = op.kv_heads, capacity // panel, op.head_width, panel
        value_shape = op.kv_heads, round_up(op.head_width, panel) // panel, capacity, panel
        key_count = op.kv_heads * capacity * op.head_width
        value_count = op.kv_heads * capacity * round_up(op.head_width, panel)
        data = allocate(2 * (key_count + value_count)).view(np.float16)
        self.keys: Halves = data[:key_count].reshape(key_shape)
        self.values: Halves = data[key_count:].reshape(value_shape)

    def grown(self, capacity: int, kept: int) -> "_Panels":
        larger = _Panels(self.op, capacity, self.panel)
        panels = round_up(kept, self.panel) // self.panel
        larger.keys[:, :panels] = self.keys[:, :panels]
        larger.values[:, :, :kept] = self.values[:, :, :kept]
        return larger

    def read(self, length: int) -> Halves:
        heads, width = self.op.kv_heads, self.op.head_width
        whole = round_up(length, self.panel)
        keys = (
            self.keys[:, : whole // self.panel].transpose(1, 3, 0, 2).reshape(whole, heads * width)
        )
        values = self.values[:, :, :length].transpose(2, 0, 1, 3)
        values = values.reshape(length, heads, round_up(width, self.panel))[..., :width]
        return np.stack([keys[:length], values.reshape(length, heads * width)])

    def write(self, contents: NDArray[np.floating]) -> None:
        heads, width, length = self.op.kv_heads, self.op.head_width, contents.shape[1]
        if contents.dtype != np.float16:
            contents = contents.clip(-_LARGEST, _LARGEST)
        keys, values = contents.reshape(2, length, heads, width)
        positions = np.arange(length)
        self.keys[:, positions // self.panel, :, positions % self.panel] = keys
        for index, first in enumerate(range(0, width, self.panel)):
            columns = values[..., first : first + self.panel].swapaxes(0, 1)
            self.values[:, index, :length, : columns.shape[-1]] = columns


class PanelCache:
    def __init__(self, attentions: Sequence[Attention], panel: int) -> None:
        self.length = 0
        self.capacity = 0
        self.addresses = np.zeros(len(attentions), np.uintp)
        self._layers = [_Panels(op, 0, panel) for op in attentions]

    def reserve(self, positions: int) -> None:
        """Layer by layer, so that growing needs room for only one more of them."""
        if positions <= self.capacity:
            return
        capacity, self.capacity = round_up(positions + positions // 4, 128), 0
        # If memory runs out midway, a capacity of 0 makes the next step even the layers out.
        for index, layer in enumerate(self._layers):
            self._layers[index] = layer = layer.grown(capacity, min(self.length, capacity))
            self.addresses[index] = layer.keys.ctypes.data
        self.capacity = capacity

    def read(self, length: int) -> CacheContents:
        if not 0 <= length <= self.length:
            raise Error(f"cannot read {length} positions of a sequence that holds {self.length}")
        return [layer.read(length) for layer in self._layers]

    def write(self, contents: CacheContents) -> None:
        length = contents[0].shape[1] if contents else 0
        self.reserve(length)
        for layer, each in zip(self._layers, contents, strict=True):
            layer.write(each)
        self.length = length
