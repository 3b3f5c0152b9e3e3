"""gpt-oss's experts. Their codes and exponents are those of GGUF's MXFP4, in another order."""

import numpy as np

from ggufsmith.arch.transforms import transposed
from ggufsmith.checkpoint.packed.parts import Parts, misfit
from ggufsmith.container import Bytes, Tensor
from ggufsmith.container.types import MXFP4

BLOCKS, SCALES = "_blocks", "_scales"


def repacked(parts: Parts, stack: str) -> Tensor:
    """[experts, inputs, outputs], as a checkpoint of floats has it. Its transpose is MXFP4."""
    blocks, scales = parts.take(stack + BLOCKS, "U8"), parts.take(stack + SCALES, "U8", "F8_E8M0")
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
        raise misfit(blocks)
    count = scales.width  # of blocks in a row

    def read(start: int, stop: int) -> Bytes:
        """Byte j held weights 2j and 2j + 1, and is to hold j and j + 16."""
        pairs = blocks.read(start * count, stop * count)
        first, second = pairs[:, :8], pairs[:, 8:]
        out = np.empty((len(pairs), MXFP4.block_bytes), np.uint8)
        out[:, 0] = scales.read(start, stop).ravel()
        out[:, 1::2] = first & 15 | second << 4
        out[:, 2::2] = first >> 4 | second & 0xF0
        return out.reshape(stop - start, count * MXFP4.block_bytes)

    shape = *scales.shape[:2], count * MXFP4.block_weights
    return transposed(Tensor(f"{parts.module}.{stack}", shape, MXFP4, read))
