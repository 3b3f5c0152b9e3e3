"""A ggml graph while it is being built."""

from collections.abc import Hashable

from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Handle, Library
from ggufsmith.runtime.backends.ggml.memory import Arena, DeviceFull


class Nodes:
    """`nodes("add", x, y)` is ggml_add. At most `size` tensors are made, which live in `arena`."""

    def __init__(self, ggml: Library, size: int) -> None:
        self.ggml = ggml
        self.arena = Arena(ggml, size, ggml.graph_overhead_custom(size, False))
        self.graph: Handle = ggml.new_graph_custom(self.arena.context, size, False)
        self.inputs: dict[Hashable, Handle] = {}
        self.pinned: dict[Handle, Device] = {}

    def __call__(self, function: str, *arguments: float) -> Handle:
        return Handle(getattr(self.ggml, function)(self.arena.context, *arguments))

    def input(self, name: Hashable, type_id: int, rows: int, width: int) -> Handle:
        if name not in self.inputs:
            self.inputs[name] = self.arena.matrix(type_id, rows, width)
            self.ggml.set_input(self.inputs[name])
        return self.inputs[name]

    def append(self, node: Handle) -> Handle:
        """Nodes run in the order of appending, which puts a store before the read of the cache."""
        self.ggml.build_forward_expand(self.graph, node)
        return node

    def pin(self, node: Handle, device: Device) -> Handle:
        """Not for a view. Unless a node has weights, ggml would run it where its neighbours run,
        and copy a whole cache there."""
        if device.supports(node):
            self.pinned[node] = device
        return node

    def store(self, pool: Handle, rows: Handle, indices: Handle, device: Device) -> None:
        """Into a matrix that outlives the step, on this device."""
        if not device.supports(self.append(self("set_rows", pool, rows, indices))):
            raise DeviceFull(device)  # too large for it to address, and ggml would abort
