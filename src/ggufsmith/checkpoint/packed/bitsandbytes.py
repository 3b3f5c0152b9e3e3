"""bitsandbytes' 8 bits, and its NF4 and FP4."""

import json

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.elements import numbers, whole
from ggufsmith.checkpoint.packed.levels import Array, Decoded
from ggufsmith.checkpoint.packed.parts import Parts, Undecodable


def decode_8_bit(parts: Parts, settings: Config) -> Decoded:
    weight = parts.matrix("weight", "I8")
    largest = parts.take("SCB", size=weight.rows)
    if parts.has("weight_format") and numbers(parts.take("weight_format", "U8", size=1)).any():
        raise Undecodable("is tiled for one kind of GPU")

    def rows(start: int, stop: int) -> Array:
        return numbers(weight, start, stop) * (whole(largest).reshape(-1, 1)[start:stop] / 127)

    return weight.shape, rows


def decode_4_bit(parts: Parts, settings: Config) -> Decoded:
    """Codes into a table of 16, high nibble first, with a scale for each run of weights."""
    kind = "fp4" if parts.has("weight.quant_state.bitsandbytes__fp4") else "nf4"
    saved = parts.take(f"weight.quant_state.bitsandbytes__{kind}", "U8")
    state = json.loads(saved.read(0, 1)[0, :4096].tobytes())
    (height, width), block = map(int, state["shape"]), int(state["blocksize"])
    codes = parts.take("weight", "U8", "F16", "BF16", "F32")  # any type may carry the bytes
    if min(height, width, block) < 1 or width % 2 or 2 * codes.nbytes != height * width:
        raise Undecodable(f"does not hold its shape, {[height, width]}")
    block = min(block, height * width)
    table, blocks = parts.take("weight.quant_map", size=16), -(-height * width // block)
    nested = "nested_blocksize" in state  # the scales are quantized in their turn
    scales = parts.take("weight.absmax", *["U8"] * nested, size=blocks)
    if nested:
        group = min(max(1, int(state["nested_blocksize"])), blocks)
        offset = float(state["nested_offset"])
        scale_table = parts.take("weight.nested_quant_map", size=256)
        group_scales = parts.take("weight.nested_absmax", size=-(-blocks // group))

    def rows(start: int, stop: int) -> Array:
        first, end, step = start * width, stop * width, codes.row_bytes
        stored = codes.read(first // 2 // step, -(-end // 2 // step)).ravel()
        pairs = stored[first // 2 % step :][: (end - first) // 2]
        values = whole(table).ravel()[np.stack([pairs >> 4, pairs & 15], 1).ravel()]
        used = np.arange(first // block, -(-end // block))
        factors = whole(scales).ravel()[used]
        if nested:
            factors = whole(scale_table).ravel()[factors]
            factors = factors * whole(group_scales).ravel()[used // group] + offset
        values *= factors[np.arange(first, end) // block - used[0]]
        return values.reshape(-1, width)

    return (height, width), rows
