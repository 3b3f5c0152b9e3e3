"""Weight matrices, loaded into the panels that the kernels read."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ggufsmith import machine
from ggufsmith.container import NATIVE_TYPES, Bytes, Tensor, TensorType
from ggufsmith.errors import Error, warn
from ggufsmith.native.runner.binding import Kernels
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.cpu.memory import LINE_BYTES, allocate
from ggufsmith.runtime.backends.widening import widened

# Of the available memory; the rest is for the KV cache, activations and other programs.
_MOST_FOR_WEIGHTS = 0.9


@dataclass(frozen=True)
class Matrix:
    data: Bytes
    type: TensorType
    width: int
    packed: bool  # in panels; or else the file's own rows, which are packed each time they are used


def load_matrices(
    tensors: Iterable[Tensor], kernels: Kernels, threads: int
) -> dict[Tensor, Matrix]:
    """Packing copies by `read`, so the file's pages never become resident beside the panels."""
    sources = {tensor: tensor for tensor in tensors}
    sources |= widened((t for t in sources if t.type not in NATIVE_TYPES), "the cpu back end")
    sizes = {
        tensor: round_up(round_up(source.rows, kernels.panel) * source.row_bytes, LINE_BYTES)
        for tensor, source in sources.items()
    }
    matrices = {}
    if sum(sizes.values()) > _MOST_FOR_WEIGHTS * machine.available_memory():
        for tensor, source in sources.items():
            if source.mapped:
                matrices[tensor] = Matrix(source.mapped(), source.type, source.width, packed=False)
                del sizes[tensor]
        if sum(sizes.values()) > machine.available_memory():
            raise MemoryError
        warn("the model does not fit in the free memory, so it runs from its file, more slowly")

    free = allocate(sum(sizes.values()))
    blocks = []
    for tensor, size in sizes.items():
        source, data, free = sources[tensor], free[:size], free[size:]
        matrices[tensor] = Matrix(data, source.type, source.width, packed=True)
        blocks.append((source, data))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda block: _pack(kernels, *block), blocks))
    return matrices


def _pack(kernels: Kernels, tensor: Tensor, data: Bytes) -> None:
    rows = round_up(tensor.rows, kernels.panel)
    panels = data[: rows * tensor.row_bytes].reshape(rows, tensor.row_bytes)
    for start, stop in tensor.row_blocks(1 << 19, kernels.panel):
        stored = np.ascontiguousarray(tensor.read(start, stop))
        if stored.shape != (stop - start, tensor.row_bytes):
            raise Error(f"{tensor.name}: its data does not have the shape {tensor.shape}")
        kernels.pack(tensor.type.id, tensor.width, stored, panels[start:])
