"""Rows of floats to stored bytes and back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ggufsmith.container import F32, NATIVE_TYPES, Bytes, Floats, Tensor, TensorType, Weights
from ggufsmith.errors import Error
from ggufsmith.native.codec import blocks
from ggufsmith.quant.foreign import decode_foreign

# The encoders work on up to this many rows side by side, so a multiple of it wastes nothing.
ROWS_AT_ONCE = 16
PANEL = blocks.PANEL
SPAN = 8  # weights that a type with a codebook rounds together


class OutOfRange(ValueError):
    """A value is NaN, infinite, or too large for the type."""

    def __init__(self, type: TensorType) -> None:
        super().__init__(f"a value is NaN, infinite or too large for {type}")


@contextmanager
def refusing_out_of_range(weights: Weights, tensor: Tensor) -> Iterator[None]:
    try:
        yield
    except OutOfRange as error:
        way_out = "BF16 holds any finite weight, and a model with others is damaged"
        raise Error(f"{tensor.name}: {error}", way_out, file=weights.source) from error


def isa() -> str:
    """The best instruction set here, or the one in GGUFSMITH_ISA. It changes only the speed.

    The runner has more sets than the encoders, so a name that is not theirs is no error here.
    """
    wanted = os.environ.get("GGUFSMITH_ISA", "").lower()
    return wanted if wanted in blocks.ISAS else blocks.ISAS[-1]


def encode(values: Floats, type: TensorType, importance: Floats | None = None) -> Bytes:
    """[rows, width] to [rows, row_bytes], on one thread and without the GIL.

    `importance`, [width], is what a squared error costs in each column; only ratios matter.
    """
    return recode(np.ascontiguousarray(values, np.float32).view(np.uint8), F32, type, importance)


def recode(
    stored: Bytes,
    source: TensorType,
    type: TensorType,
    importance: Floats | None = None,
    upper: Floats | None = None,
) -> Bytes:
    """`encode(decode(stored, source), type)`, with the floats never leaving the fastest cache.

    `upper`, for rows of at most PANEL, turns on error feedback: it is the upper Cholesky factor of
    the inputs' inverse covariance.
    """
    if source not in NATIVE_TYPES:
        stored, source = decode(stored, source).view(np.uint8), F32
    width = _width(stored, source)
    if type not in NATIVE_TYPES:
        raise ValueError(f"there is no encoder for {type}")
    if stored.ndim != 2 or width % type.block_weights:
        raise ValueError(f"these are not rows of whole {type} blocks")
    if importance is not None:
        importance = np.require(importance, np.float32, ["C", "A"])
        if importance.shape != (width,) or not 0 <= importance.min() <= importance.max() < np.inf:
            raise ValueError("importance must be one finite number from 0 up for each column")
    if upper is not None and (width > PANEL or upper.shape != (width, width)):
        raise ValueError("the factor does not fit the rows")
    encoded = np.empty((len(stored), type.row_bytes(width)), np.uint8)
    stored = np.ascontiguousarray(stored)
    if encoded.size and not blocks.encode(
        isa(), type.id, stored, source.id, width, encoded, importance, upper
    ):
        raise OutOfRange(type)
    return encoded


def decode(stored: Bytes, type: TensorType) -> Floats:
    """[rows, row_bytes] to [rows, width]. The result may share memory with `stored`."""
    if type == F32:
        return stored.view(np.float32)
    if type not in NATIVE_TYPES:
        return decode_foreign(stored, type)
    values = np.empty((*stored.shape[:-1], _width(stored, type)), np.float32)
    if values.size:
        blocks.decode(isa(), type.id, stored.ravel(), values.ravel())
    return values


def floats(tensor: Tensor, start: int = 0, stop: int | None = None) -> Floats:
    """Rows [start, stop) as [rows, width]; a vector is one row."""
    return decode(tensor.read(start, tensor.rows if stop is None else stop), tensor.type)


def _width(stored: Bytes, type: TensorType) -> int:
    count: int = stored.shape[-1] // type.block_bytes
    if count * type.block_bytes != stored.shape[-1]:
        raise ValueError(f"rows of {stored.shape[-1]} bytes are not whole {type} blocks")
    return count * type.block_weights
