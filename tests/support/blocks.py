"""Stored rows of any type, made without an encoder."""

import gguf
import numpy as np

from ggufsmith.container.types import NEWEST_TYPES
from ggufsmith.quant.codec import decode


def decoded(stored, type):
    with np.errstate(all="ignore"):
        if type in NEWEST_TYPES:  # which the package may lack; test_foreign.py holds these to ggml
            return decode(stored, type)
        return gguf.dequantize(stored, gguf.GGMLQuantizationType(type.id))


def random_blocks(type, rows, width, largest=1e3):
    """Random bytes, so that every bit of a block matters; without the blocks of absurd size."""
    count = rows * width // type.block_weights
    random, kept = np.random.default_rng(type.id), []
    while sum(map(len, kept)) < count:
        blocks = random.integers(0, 256, (count, type.block_bytes), np.uint8)
        sizes = np.abs(decoded(blocks, type)).max(axis=1)
        kept.append(blocks[(sizes > 1e-3) & (sizes < largest)])
    return np.concatenate(kept)[:count].reshape(rows, -1)
