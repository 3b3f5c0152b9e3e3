"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound save it.

qweight is [inputs in words, outputs], qzeros is [groups, outputs in words], and scales is
[groups, outputs].
"""

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.elements import numbers, whole
from ggufsmith.checkpoint.packed import levels as lv
from ggufsmith.checkpoint.packed.parts import Parts, Undecodable, misfit
from ggufsmith.checkpoint.packed.settings import GPTQ_BITS, form_of, method_of, stated
from ggufsmith.container import Tensor, remembering


def decode(parts: Parts, settings: Config) -> lv.Decoded:
    if method_of(settings) not in ("gptq", "auto-round"):
        raise Undecodable(
            "has no quantization_config in config.json that says which",
            "restore the config.json or quantize_config.json that was saved with it",
        )
    codes, zeros = parts.matrix("qweight", "I32"), parts.matrix("qzeros", "I32")
    scales, outputs = parts.matrix("scales"), codes.width
    if scales.width != outputs:
        raise misfit(scales)
    # A module may have settings of its own, and its shapes tell which.
    fitting = [
        bits
        for bits in stated(settings, "bits") & set(GPTQ_BITS)
        if zeros.shape == (scales.rows, -(-outputs * bits // 32)) and 32 * codes.rows % bits == 0
    ]
    if len(fitting) != 1:
        raise Undecodable("does not hold 2, 3, 4 or 8 bits as config.json says")
    bits, convention = fitting[0], _zero_convention(settings)
    if bits == 3 and convention == "less by words":
        _check_three_bit_zeros(zeros, settings)
    inputs = 32 * codes.rows // bits
    if parts.has("g_idx"):
        groups = lv.saved_groups(parts.take("g_idx", "I32", "I64", size=inputs), scales.rows)
    else:
        sizes = stated(settings, "group_size")
        groups = lv.runs(inputs, lv.group_size(inputs, scales.rows, sizes, "group_size"))
    return lv.scaled(
        (outputs, inputs),
        lambda start, stop: lv.fields(lv.held(codes)[:, start:stop].T, bits),
        lv.spread(lambda start, stop: whole(scales)[:, start:stop].T, groups),
        lv.spread(lambda start, stop: _zeros(zeros, bits, convention)[:, start:stop].T, groups),
    )


def _zero_convention(settings: Config) -> str:
    """The first format stores each zero less one. GPTQModel subtracts from whole words, so that
    a zero of 0 borrows from its neighbour."""
    if form_of(settings) in ("gptq_v2", "auto_round", "auto_round:gptqmodel"):
        return "as they are"
    return "less by words" if "gptqmodel" in str(settings.values.get("meta")) else "less"


@remembering(1)
def _zeros(qzeros: Tensor, bits: int, convention: str) -> lv.Array:
    words = numbers(qzeros).view(np.uint32)
    if convention == "less by words" and bits != 3:
        return lv.fields(words + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
    return lv.fields(words, bits) + (convention != "as they are") & 2**bits - 1


def _check_three_bit_zeros(qzeros: Tensor, settings: Config) -> None:
    """Older releases of GPTQModel took 4 from each, which shows where all should be 4."""
    if settings.get("sym", bool, True) and not qzeros.read(0, 1).any():
        raise Undecodable("has 3-bit zeros as an old GPTQModel saved them, which no other reads")
