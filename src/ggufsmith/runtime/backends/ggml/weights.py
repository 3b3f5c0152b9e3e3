"""Puts a graph's weights where ggml multiplies them best. Matrices keep their stored type."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from ctypes import POINTER, c_void_p
from itertools import count, takewhile

import numpy as np

from ggufsmith import machine
from ggufsmith.container import F32, Tensor
from ggufsmith.container.types import KERNEL_TYPES, NEWEST_TYPES
from ggufsmith.errors import listed, warn
from ggufsmith.graph import ops
from ggufsmith.quant.codec import floats
from ggufsmith.runtime.backends.blocks import ROTATION
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.layers import PIECE_TOKENS, weights_of
from ggufsmith.runtime.backends.ggml.library import I32, Handle
from ggufsmith.runtime.backends.ggml.limits import lacks_product_kernel
from ggufsmith.runtime.backends.ggml.memory import Arena, ask_for_huge_pages, upload

_USAGE_WEIGHTS = 1  # makes the scheduler run an op where its weights are
_MOST_REPACKED = 0.9  # of the available memory
_ALIGNMENT = 32  # of memory that ggml's CPU device borrows


class LoadedWeights:
    """`weights[op, field]` is the ggml tensor for a field of an op, such as "bias"."""

    def __init__(
        self,
        homes: Mapping[ops.Op, Device],
        in_blocks: Collection[ops.Op],
        cpu: Device,
        owner: ExitStack,
    ) -> None:
        """Whatever is allocated lives until `owner` closes."""
        self._cpu, self._owner, self._ggml = cpu, owner, cpu.ggml
        self._loaded: dict[tuple[ops.Op, str], Handle] = {}
        self._stranded: dict[str, None] = {}  # slices of one tensor are named once
        groups: dict[tuple[Device, Handle], dict[tuple[ops.Op, str], Tensor]] = defaultdict(dict)
        # Repacking copies, while a file that is larger than memory can still be mapped.
        on_cpu = (m.nbytes for op, home in homes.items() if home == cpu for m in op.matrices())
        self._may_repack = sum(on_cpu) <= _MOST_REPACKED * machine.available_memory()
        for op, device in homes.items():
            tensors = _tensors(op)
            if op in in_blocks:
                tensors["rotation"] = Tensor.of("rotation", ROTATION)
            for field, tensor in tensors.items():
                is_matrix = tensor in op.matrices()
                place = self._place(tensor, device) if is_matrix else (device, device.buffer_type)
                groups[place][op, field] = tensor
        if self._stranded:
            names = listed(list(self._stranded))
            warn(f"the GPU cannot multiply {names}; the CPU does that instead")
        for (device, buffer_type), group in groups.items():
            self._load(group, device, buffer_type)

    def __getitem__(self, key: tuple[ops.Op, str]) -> Handle:
        return self._loaded[key]

    def _place(self, matrix: Tensor, device: Device) -> tuple[Device, Handle]:
        if device.is_gpu:
            if self._multiplies(matrix, device) and not lacks_product_kernel(device.family, matrix):
                return device, device.buffer_type
            self._stranded[f"{matrix.name} ({matrix.type})"] = None
        for buffer_type in _repacking_buffer_types(self._cpu) if self._may_repack else ():
            if self._multiplies(matrix, self._cpu, buffer_type):
                return self._cpu, buffer_type
        return self._cpu, self._cpu.buffer_type

    def _multiplies(self, matrix: Tensor, device: Device, within: Handle | None = None) -> bool:
        """A repacking buffer crashes on a matrix that it has no layout for, so ask first."""
        with Arena(self._ggml, 4) as trial:
            weight = trial.like(matrix)
            if within:
                trial.allocate(device, within)  # never touched, so it costs no memory
            if len(matrix.shape) == 3:
                x = trial.stack(F32.id, PIECE_TOKENS, 1, matrix.width)
                chosen = trial.matrix(I32, PIECE_TOKENS, 1)
                return device.supports(self._ggml.mul_mat_id(trial.context, weight, x, chosen))
            x = trial.matrix(F32.id, PIECE_TOKENS, matrix.width)
            return device.supports(self._ggml.mul_mat(trial.context, weight, x))

    def _load(
        self, tensors: Mapping[tuple[ops.Op, str], Tensor], device: Device, buffer_type: Handle
    ) -> None:
        arena = self._owner.enter_context(Arena(self._ggml, len(tensors)))
        repacks = buffer_type != device.buffer_type
        copies = {}
        for key, tensor in tensors.items():
            handle = self._loaded[key] = arena.like(tensor)
            if device.is_gpu or repacks or not self._borrow(arena, handle, tensor):
                copies[handle] = tensor
        if copies:
            buffer = arena.allocate(device, buffer_type)
            self._ggml.backend_buffer_set_usage(buffer, _USAGE_WEIGHTS)
            if not device.is_gpu:
                ask_for_huge_pages(self._ggml, buffer)
        for handle, tensor in copies.items():
            for start, stop in [(0, tensor.rows)] if repacks else tensor.row_blocks(1 << 24):
                upload(self._ggml, handle, tensor.read(start, stop), start * tensor.row_bytes)

    def _borrow(self, arena: Arena, handle: Handle, tensor: Tensor) -> bool:
        """Use the file's own pages, if the tensor has them. The graph keeps them mapped."""
        address = tensor.mapped().ctypes.data if tensor.mapped else None
        if address is None or address % _ALIGNMENT:
            return False
        buffer = self._ggml.backend_cpu_buffer_from_ptr(address, tensor.nbytes)
        arena.callback(self._ggml.backend_buffer_free, buffer)
        self._ggml.backend_buffer_set_usage(buffer, _USAGE_WEIGHTS)
        self._ggml.backend_tensor_alloc(buffer, handle, address)
        return True


def decodes(device: Device, table: Tensor) -> bool:
    """Whether a GPU decodes the rows of this table. The host takes longer over those of a prompt
    than a fast GPU does over several layers."""
    is_usual = table.type in KERNEL_TYPES and table.type not in NEWEST_TYPES
    if not (device.is_gpu and is_usual) or lacks_product_kernel(device.family, table):
        return False
    with Arena(device.ggml, 3) as trial:
        stored, rows = trial.matrix(table.type.id, 1, table.width), trial.matrix(I32, 1, 1)
        return device.supports(device.ggml.get_rows(trial.context, stored, rows))


def _tensors(op: ops.Op) -> dict[str, Tensor]:
    if isinstance(op, ops.Rope):
        # With a base of 1, ggml's angle is position / divisor. Its CPU code reads a divisor for
        # every pair of the head, rotated or not. A frequency of 0 becomes one too low to show.
        divisors = np.ones(op.head_width // 2, np.float32)
        divisors[: len(op.frequencies)] = 1 / np.maximum(op.frequencies, 1e-30)
        return {"divisors": Tensor.of("divisors", divisors)}
    return {  # ggml adds and scales only by F32 vectors
        field: tensor if tensor in op.matrices() else Tensor.of(tensor.name, floats(tensor))
        for field, tensor in weights_of(op).items()
    }


def _repacking_buffer_types(cpu: Device) -> list[Handle]:
    get = cpu.ggml.extension(cpu.handle, "dev_get_extra_bufts", POINTER(c_void_p), c_void_p)
    types = get and get(cpu.handle)
    return list(takewhile(bool, (types[i] for i in count()))) if types else []
