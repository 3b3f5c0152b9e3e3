"""Rows of floats to stored bytes and back."""

import numpy as np

from ggufsmith.container.types import F32, TensorType
from ggufsmith.container.weights import Bytes, Floats, Tensor


def decode(stored: Bytes, type: TensorType) -> Floats:
    """[rows, row_bytes] to [rows, width]. The result may share memory with `stored`."""
    if type == F32:
        return stored.view(np.float32)
    import gguf

    values: Floats = gguf.dequantize(stored, gguf.GGMLQuantizationType(type.id))
    return values


def floats(tensor: Tensor, start: int = 0, stop: int | None = None) -> Floats:
    """Rows [start, stop) as [rows, width]; a vector is one row."""
    return decode(tensor.read(start, tensor.rows if stop is None else stop), tensor.type)
