"""The element types of a checkpoint's tensors, under their safetensors names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import BF16, F16, F32, FLOAT_TYPES, Tensor, TensorType, remembering
from ggufsmith.quant.codec import floats

# These have no GGUF id: they are buffers, or the parts of an already quantized matrix.
# Name -> torch's name, and the numpy type that holds the bits.
_OTHERS = {
    "F64": ("float64", "<f8"),
    "F8_E4M3": ("float8_e4m3fn", "u1"),
    "F8_E5M2": ("float8_e5m2", "u1"),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", "u1"),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", "u1"),
    "F8_E8M0": ("float8_e8m0fnu", "u1"),
    "BOOL": ("bool", "u1"),
    **{f"I{bits}": (f"int{bits}", f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
ELEMENT_TYPES = {type.name: type for type in FLOAT_TYPES} | {
    name: TensorType(name, -1, 1, np.dtype(bits).itemsize) for name, (_, bits) in _OTHERS.items()
}
TORCH_TYPES = {"torch.float32": F32, "torch.float16": F16, "torch.bfloat16": BF16} | {
    f"torch.{torch_name}": ELEMENT_TYPES[name] for name, (torch_name, _) in _OTHERS.items()
}


def numbers(tensor: Tensor, start: int = 0, stop: int | None = None) -> NDArray[Any]:
    """Rows [start, stop) of any element type; of an 8-bit float, its bits."""
    if tensor.type in FLOAT_TYPES:
        return floats(tensor, start, stop)
    stored = tensor.read(start, tensor.rows if stop is None else stop)
    return stored.view(_OTHERS[tensor.type.name][1])


@remembering(8)
def whole(tensor: Tensor) -> NDArray[Any]:
    """A small tensor that every block of a matrix needs, such as its scales or a LoRA factor."""
    return numbers(tensor)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Reads only as far as the first difference."""
    if first.read is second.read:
        return True
    if first.shape != second.shape or 0 in first.shape:
        return first.shape == second.shape
    return all(
        np.array_equal(numbers(first, *rows), numbers(second, *rows), equal_nan=True)
        for rows in first.row_blocks(1 << 18)
    )
