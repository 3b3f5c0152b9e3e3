"""Keys and values in Q8_0 blocks, as every back end reads and writes them and a session holds them.

A head is padded with zeros to whole blocks, and each block is rotated before it is rounded. Without
that, the few very large columns that keys have would set the step for their whole block. Attention
rotates its queries likewise, which leaves the scores as they were, and rotates its result back.
"""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import Floats
from ggufsmith.graph.ops import Attention
from ggufsmith.quantities import round_up

Blocks = NDArray[np.void]

BLOCK_WIDTH = 32
BLOCK = np.dtype([("scale", np.float16), ("codes", np.int8, BLOCK_WIDTH)])  # as in GGUF
# Hadamard's matrix, which is symmetric and its own inverse.
ROTATION: Floats = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5).astype(np.float32) / 32**0.5
_LARGEST = float(np.finfo(np.float16).max)


def padded_width(op: Attention) -> int:
    """Of a head."""
    return round_up(op.head_width, BLOCK_WIDTH)


def block_count(op: Attention) -> int:
    """Of one position's keys, and of its values."""
    return op.kv_heads * padded_width(op) // BLOCK_WIDTH


def to_blocks(op: Attention, kv: NDArray[np.floating]) -> Blocks:
    """From [..., kv_heads * head_width] to [..., block_count]."""
    heads = np.zeros((*kv.shape[:-1], op.kv_heads, padded_width(op)), np.float32)
    heads[..., : op.head_width] = kv.reshape(*heads.shape[:-1], op.head_width)
    blocks = np.empty((*kv.shape[:-1], block_count(op)), BLOCK)
    with np.errstate(invalid="ignore"):  # a NaN stays in its block's scale, whatever the codes are
        rotated = _rotated(heads).clip(-_LARGEST, _LARGEST).reshape(*blocks.shape, BLOCK_WIDTH)
        largest = np.abs(rotated).max(-1)
        blocks["scale"] = largest / 127
        blocks["codes"] = np.rint(rotated * (127 / np.maximum(largest, 1e-30))[..., None])
    return blocks


def from_blocks(op: Attention, blocks: Blocks) -> Floats:
    rotated = blocks["codes"] * blocks["scale"].astype(np.float32)[..., None]
    heads = _rotated(rotated).reshape(*blocks.shape[:-1], op.kv_heads, padded_width(op))
    return heads[..., : op.head_width].reshape(*blocks.shape[:-1], op.k.width)


def converted(op: Attention, kv: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Keys and values in blocks or in any floats, as a cache of `dtype` holds them."""
    if kv.dtype == dtype:
        return kv
    if dtype == BLOCK:
        return to_blocks(op, kv)
    values = from_blocks(op, kv) if kv.dtype == BLOCK else kv
    return (values.clip(-_LARGEST, _LARGEST) if dtype == np.float16 else values).astype(dtype)


def _rotated(x: Floats) -> Floats:
    return x.reshape(-1, BLOCK_WIDTH) @ ROTATION
