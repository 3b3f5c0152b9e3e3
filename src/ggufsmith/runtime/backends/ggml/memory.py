"""Tensors in ggml's memory: who owns them, and copying bytes in and out."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from numpy.typing import NDArray

from ggufsmith.container import Tensor, TensorType
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Handle, InitParams, Library


class DeviceFull(Exception):
    """A device cannot hold what it was asked to. The back end adds the way out."""

    def __init__(self, device: Device) -> None:
        self.device = device


class Arena(ExitStack[None]):
    """A ggml context with room to describe `tensors` tensors, and the buffers of their bytes.

    Closing frees both. Describing one tensor too many aborts the process.
    """

    def __init__(self, ggml: Library, tensors: int, extra_bytes: int = 0) -> None:
        super().__init__()
        self.ggml = ggml
        size = tensors * ggml.tensor_overhead() + extra_bytes
        self.context: Handle = ggml.init(InitParams(size, None, no_alloc=True))
        self.callback(ggml.free, self.context)

    def matrix(self, type_id: int, rows: int, width: int) -> Handle:
        return Handle(self.ggml.new_tensor_2d(self.context, type_id, width, rows))

    def stack(self, type_id: int, count: int, rows: int, width: int) -> Handle:
        return Handle(self.ggml.new_tensor_3d(self.context, type_id, width, rows, count))

    def like(self, tensor: Tensor) -> Handle:
        rows = tensor.shape[-2] if len(tensor.shape) == 3 else tensor.rows
        return self.stack(tensor.type.id, tensor.rows // rows, rows, tensor.width)

    def allocate(self, device: Device, buffer_type: Handle) -> Handle:
        """One buffer for all the tensors that have no bytes yet."""
        buffer = self.ggml.backend_alloc_ctx_tensors_from_buft(self.context, buffer_type)
        if not buffer:
            raise DeviceFull(device)
        self.callback(self.ggml.backend_buffer_free, buffer)
        return Handle(buffer)


def enlarged(
    old: Sequence[Handle | None], type: TensorType, rows: int, width: int, device: Device
) -> tuple[Arena, list[Handle]]:
    """For each old matrix, a new one that starts with its rows, if any, and is otherwise zero."""
    ggml, row_bytes = device.ggml, type.row_bytes(width)
    arena = Arena(ggml, 2 * len(old))
    new = [arena.matrix(type.id, rows, width) for _ in old]
    copies = []
    for source, target in zip(old, new, strict=True):
        if source:
            sizes = width, ggml.nbytes(source) // row_bytes
            copies.append((source, ggml.view_2d(arena.context, target, *sizes, row_bytes, 0)))
    try:
        ggml.backend_buffer_clear(arena.allocate(device, device.buffer_type), 0)
    except BaseException:
        arena.close()
        raise
    for source, target in copies:
        ggml.backend_tensor_copy(source, target)
    return arena, new


def ask_for_huge_pages(ggml: Library, buffer: Handle) -> None:
    """For a host buffer that is still untouched. Only Linux has them on request."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = ggml.backend_buffer_get_base(buffer)
        skipped = -start % mmap.PAGESIZE
        size = max(0, ggml.backend_buffer_get_size(buffer) - skipped)
        pages = ctypes.c_void_p(start + skipped), ctypes.c_size_t(size)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_HUGEPAGE)


def upload(ggml: Library, tensor: Handle, array: NDArray[Any], offset: int = 0) -> None:
    _check_extent(ggml, tensor, array, offset)
    ggml.backend_tensor_set(tensor, array.ctypes.data, offset, array.nbytes)


def download(ggml: Library, tensor: Handle, array: NDArray[Any], offset: int = 0) -> None:
    _check_extent(ggml, tensor, array, offset)
    ggml.backend_tensor_get(tensor, array.ctypes.data, offset, array.nbytes)


def _check_extent(ggml: Library, tensor: Handle, array: NDArray[Any], offset: int) -> None:
    if not array.flags.c_contiguous or not 0 <= offset <= ggml.nbytes(tensor) - array.nbytes:
        raise ValueError(f"an array of shape {array.shape} does not fit its tensor at {offset}")
