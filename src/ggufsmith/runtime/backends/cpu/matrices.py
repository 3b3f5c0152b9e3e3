"""Weight matrices, loaded into the panels that the kernels read."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ggufsmith import machine
from ggufsmith.container import Bytes, Tensor, TensorType
from ggufsmith.container.types import KERNEL_TYPES
from ggufsmith.errors import Error, warn
from ggufsmith.native.runner.binding import Kernels
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.cpu.memory import LINE_BYTES, allocate
from ggufsmith.runtime.backends.widening import widened

# Of the available memory; the rest is for the KV cache, activations and other programs.
_MOST_FOR_WEIGHTS = 0.9
# The same, where the pages of the experts' file need room as well.
_MOST_BESIDE_EXPERTS = 0.5


@dataclass(frozen=True)
class Matrix:
    """Or a stack of them."""

    data: Bytes
    type: TensorType
    width: int
    stride: int  # bytes from one matrix of a stack to the next
    packed: bool  # in panels; or else the file's own rows, which are packed each time they are used


def load_matrices(
    tensors: Iterable[Tensor], kernels: Kernels, threads: int
) -> dict[Tensor, Matrix]:
    """Packing copies by `read`, so the file's pages never become resident beside the panels."""
    sources = {tensor: tensor for tensor in tensors}
    sources |= widened((t for t in sources if t.type not in KERNEL_TYPES), "the cpu back end")

    def stride_of(source: Tensor) -> int:
        row_bytes = kernels.packed_row_bytes(source.type.id, source.width)
        return round_up(round_up(source.shape[-2], kernels.panel) * row_bytes, LINE_BYTES)

    sizes = {source: len(source.matrices()) * stride_of(source) for source in sources.values()}
    packed = _worth_packing(sizes)
    free = allocate(sum(sizes[source] for source in packed))
    matrices, blocks = {}, list[tuple[Tensor, Bytes]]()
    for tensor, source in sources.items():
        if source in packed:
            data, free, stride = free[: sizes[source]], free[sizes[source] :], stride_of(source)
            blocks += zip(source.matrices(), data.reshape(-1, stride), strict=True)
        else:
            data, stride = source.stored(), source.shape[-2] * source.row_bytes
        matrices[tensor] = Matrix(data, source.type, source.width, stride, source in packed)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda block: _pack(kernels, *block), blocks))
    return matrices


def _worth_packing(sizes: dict[Tensor, int]) -> set[Tensor]:
    """All, if they fit. Otherwise the experts stay in the file, since a token reads few of them;
    and if that is not enough, so does all that a file holds."""
    available = machine.available_memory()
    if sum(sizes.values()) <= _MOST_FOR_WEIGHTS * available:
        return set(sizes)
    unmapped = {tensor for tensor in sizes if not tensor.mapped}
    if sum(map(sizes.__getitem__, unmapped)) > available:
        raise MemoryError
    warn("the model does not fit in the free memory, so it runs from its file, more slowly")
    dense = unmapped | {tensor for tensor in sizes if len(tensor.shape) == 2}
    fits = sum(map(sizes.__getitem__, dense)) <= _MOST_BESIDE_EXPERTS * available
    return dense if fits else unmapped


def _pack(kernels: Kernels, tensor: Tensor, data: Bytes) -> None:
    rows = round_up(tensor.rows, kernels.panel)
    row_bytes = kernels.packed_row_bytes(tensor.type.id, tensor.width)
    panels = data[: rows * row_bytes].reshape(rows, row_bytes)
    for start, stop in tensor.row_blocks(1 << 19, kernels.panel):
        stored = np.ascontiguousarray(tensor.read(start, stop))
        if stored.shape != (stop - start, tensor.row_bytes):
            raise Error(f"{tensor.name}: its data does not have the shape {tensor.shape}")
        kernels.pack(tensor.type.id, tensor.width, stored, panels[start:])
