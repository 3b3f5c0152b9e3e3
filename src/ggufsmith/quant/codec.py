"""Rows of floats to stored bytes and back."""

import os

import numpy as np

from ggufsmith.container.types import F32, NATIVE_TYPES, TensorType
from ggufsmith.container.weights import Bytes, Floats, Tensor
from ggufsmith.errors import Error
from ggufsmith.native.codec import blocks

# The encoders work on up to this many rows side by side, so a multiple of it wastes nothing.
ROWS_AT_ONCE = 16


class OutOfRange(ValueError):
    """A value is NaN, infinite, or too large for the type."""

    def __init__(self, type: TensorType) -> None:
        super().__init__(f"a value is NaN, infinite or too large for {type}")


def isa() -> str:
    """The best instruction set here, or the one in GGUFSMITH_ISA. It changes only the speed."""
    wanted = os.environ.get("GGUFSMITH_ISA", "").lower()
    return wanted if wanted in blocks.ISAS else blocks.ISAS[-1]


def encode(values: Floats, type: TensorType, importance: Floats | None = None) -> Bytes:
    """[rows, width] to [rows, row_bytes], on one thread and without the GIL.

    `importance`, [width], is what a squared error costs in each column; only ratios matter.
    """
    values, importance = checked(values, type, importance)
    stored = np.empty((len(values), type.row_bytes(values.shape[1])), np.uint8)
    if values.size and not blocks.encode(isa(), type.id, values, stored, importance):
        raise OutOfRange(type)
    return stored


def decode(stored: Bytes, type: TensorType) -> Floats:
    """[rows, row_bytes] to [rows, width]. The result may share memory with `stored`."""
    if type == F32:
        return stored.view(np.float32)
    if type not in NATIVE_TYPES:
        return _decode_with_gguf(stored, type)
    count, rest = divmod(stored.shape[-1], type.block_bytes)
    if rest:
        raise ValueError(f"rows of {stored.shape[-1]} bytes are not whole {type} blocks")
    values = np.empty((*stored.shape[:-1], count * type.block_weights), np.float32)
    if values.size:
        blocks.decode(isa(), type.id, stored.ravel(), values.ravel())
    return values


def floats(tensor: Tensor, start: int = 0, stop: int | None = None) -> Floats:
    """Rows [start, stop) as [rows, width]; a vector is one row."""
    return decode(tensor.read(start, tensor.rows if stop is None else stop), tensor.type)


def checked(
    values: Floats, type: TensorType, importance: Floats | None
) -> tuple[Floats, Floats | None]:
    """An encoder's arguments in the form that C trusts."""
    if type not in NATIVE_TYPES:
        raise ValueError(f"there is no encoder for {type}")
    if values.ndim != 2 or values.shape[1] % type.block_weights:
        raise ValueError(f"the shape {values.shape} is not rows of whole {type} blocks")
    if importance is not None:
        importance = np.require(importance, np.float32, "CA")
        in_range = (importance >= 0) & (importance < np.inf)
        if importance.shape != values.shape[1:] or not in_range.all():
            raise ValueError("importance must be one finite number from 0 up for each column")
    return np.require(values, np.float32, "CA"), importance


def _decode_with_gguf(stored: Bytes, type: TensorType) -> Floats:
    import gguf

    try:
        values: Floats = gguf.dequantize(stored, gguf.GGMLQuantizationType(type.id))
    except NotImplementedError as error:
        raise Error(
            f"tensors of the type {type} cannot be decoded; use another quantization of this model"
        ) from error
    return values
