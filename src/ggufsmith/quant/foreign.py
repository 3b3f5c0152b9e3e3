"""Decodes the types that our C code lacks: the newest in numpy, and the others with `gguf`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import Bytes, Floats, TensorType
from ggufsmith.container.types import F8_E4M3, NVFP4, Q1_0, Q2_0, Q4_0
from ggufsmith.errors import Error

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_EXPONENTS, _MANTISSAS = np.divmod(np.arange(128), 8)
_MAGNITUDES = np.ldexp(_MANTISSAS + 8.0 * (_EXPONENTS > 0), np.maximum(_EXPONENTS, 1) - 10)
_E4M3 = np.r_[_MAGNITUDES[:-1], np.nan, -_MAGNITUDES[:-1], np.nan].astype(np.float32)
# As a scale, ggml takes NaN for 0 and ignores the sign.
_UNSIGNED_E4M3 = np.r_[_MAGNITUDES[:-1], 0, _MAGNITUDES].astype(np.float32)

# After an F16 scale, these pack a small whole number for each weight. By byte: its numbers.
_BYTES = np.arange(256)[:, None]
LEVELS = {
    Q1_0: (2 * (_BYTES >> np.arange(8) & 1) - 1).astype(np.int8),
    Q2_0: ((_BYTES >> np.arange(0, 8, 2) & 3) - 1).astype(np.int8),
}


def decode_foreign(stored: Bytes, type: TensorType) -> Floats:
    if type not in _DECODERS:
        return _decode_with_gguf(stored, type)
    with np.errstate(invalid="ignore", over="ignore"):  # a damaged scale may be infinite
        values: Floats = _DECODERS[type](stored.reshape(-1, type.block_bytes))
    width = stored.shape[-1] // type.block_bytes * type.block_weights
    return values.reshape(*stored.shape[:-1], width)


def as_q4_0(stored: Bytes, type: TensorType) -> Bytes:
    """Rows of a type in LEVELS as Q4_0, which holds the same weights exactly.

    CUDA's error in a product is in proportion to the scale, so each block whose scale can be
    divided exactly has its numbers spread over Q4_0's range, from -8 to 7.
    """
    blocks = stored.reshape(-1, type.block_bytes)
    parts = type.block_weights // Q4_0.block_weights
    scales = blocks[:, :2].copy().view(np.float16)
    with np.errstate(invalid="ignore"):  # a damaged scale may be NaN
        factors = np.where(scales / -4 * -4 == scales, np.int8(-4), np.int8(1))
        scales /= factors
    numbers = LEVELS[type][blocks[:, 2:]] * factors[:, :, None]
    codes = (numbers + 8).view(np.uint8).reshape(-1, parts, 2, 16)
    out = np.empty((len(blocks), parts, Q4_0.block_bytes), np.uint8)
    out[..., :2] = scales.view(np.uint8)[:, None]
    out[..., 2:] = codes[:, :, 0] | codes[:, :, 1] << 4
    return out.reshape(len(stored), stored.shape[1] // type.block_bytes * parts * Q4_0.block_bytes)


def _scaled_levels(blocks: Bytes, type: TensorType) -> NDArray[Any]:
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    return scales * LEVELS[type][blocks[:, 2:]].reshape(-1, type.block_weights)


def _nvfp4(blocks: Bytes) -> NDArray[Any]:
    """Four scales, and then for each of them 16 weights: the low nibbles before the high ones."""
    codes = blocks[:, 4:].reshape(-1, 4, 8)
    nibbles = np.concatenate([codes & 15, codes >> 4], axis=2)
    return _UNSIGNED_E4M3[blocks[:, :4, None]] * _E2M1[nibbles]


_DECODERS: dict[TensorType, Callable[[Bytes], NDArray[Any]]] = {
    Q1_0: lambda blocks: _scaled_levels(blocks, Q1_0),
    Q2_0: lambda blocks: _scaled_levels(blocks, Q2_0),
    NVFP4: _nvfp4,
    F8_E4M3: lambda blocks: _E4M3[blocks],
}


def _decode_with_gguf(stored: Bytes, type: TensorType) -> Floats:
    import gguf

    try:
        values: Floats = gguf.dequantize(stored, gguf.GGMLQuantizationType(type.id))
    except NotImplementedError as error:
        cause = f"tensors of the type {type} cannot be decoded"
        raise Error(cause, "use another quantization of this model") from error
    return values
