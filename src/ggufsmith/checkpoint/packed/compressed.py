"""compressed-tensors: integers and FP8 as they are, integers in words, and FP4 in bytes."""

import re

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.elements import numbers, whole
from ggufsmith.checkpoint.packed import levels as lv
from ggufsmith.checkpoint.packed.fp8 import SCALES, block_shape
from ggufsmith.checkpoint.packed.parts import FLOATS, Parts, Undecodable, misfit
from ggufsmith.checkpoint.packed.settings import form_of, schemes
from ggufsmith.container import Tensor, remembering

_INTEGERS = ("I8", "I16", "I32")


def decode(parts: Parts, settings: Config) -> lv.Decoded:
    scheme = _weights_scheme(settings, parts.module)
    is_fp4, is_dense = parts.type("weight_packed") == "U8", parts.type("weight") in FLOATS
    shape, levels = _levels(parts, scheme)
    scales, zeros = _scales_and_zeros(parts, scheme, settings, shape)
    if not is_dense:
        if not zeros and not scheme.get("symmetric", bool, True):
            raise Undecodable("lacks its weight_zero_point")
        if zeros and is_fp4 and not scheme.get("symmetric", bool, True):
            raise Undecodable("is asymmetric FP4")
        shape, rows = lv.scaled(shape, levels, scales, zeros)
        return shape, (lambda start, stop: _as_bf16(rows(start, stop))) if is_fp4 else rows
    status = settings.get("quantization_status", str, "initialized")
    if status == "decompressed" or (status == "compressed" and form_of(settings) == "dense"):
        return shape, levels
    if status == "compressed" or not scheme.values:
        raise Undecodable("has floats beside its scales, which may be its weights or their levels")
    return lv.scaled(shape, _rounded(levels, scales, zeros, scheme), scales, zeros)


def _weights_scheme(settings: Config, module: str) -> Config:
    """As in the library, a module's name comes before a pattern, and a pattern before a class."""
    by_target = {
        target: scheme.section("weights")
        for scheme in schemes(settings)
        for target in scheme.values.get("targets") or ["Linear"]
    }
    choices = [weights for weights in by_target.values() if weights.values]
    if all(weights.values == choices[0].values for weights in choices):
        return choices[0] if choices else Config(settings.source, {})
    patterns = (t for t in sorted(by_target) if t[:3] == "re:" and _matches(t[3:], module))
    kind = "Embedding" if re.search(r"(embed_\w+|wte|wpe)$", module) else "Linear"
    for target in (module, *patterns, kind):
        if target in by_target:
            return by_target[target]
    raise Undecodable("is the target of none of config.json's config_groups")


def _matches(pattern: str, module: str) -> bool:
    # Backtracking is bounded by the number of repeats and choices, if no group is repeated.
    repeats, choices = len(re.findall("[*+{]", pattern)), len(re.findall("[?(]", pattern))
    try:
        if re.search(r"\)[*+{]", pattern) or repeats > 4 or choices > 8 or len(pattern) > 2000:
            raise re.error("too many repeats")
        return bool(re.match(pattern, module))
    except re.error as error:
        cause = f"cannot be matched with the target {pattern:.80} ({error})"
        raise Undecodable(cause, "write the modules' names out in config.json") from error


def _levels(parts: Parts, scheme: Config) -> lv.Decoded:
    if not parts.has("weight_packed"):
        weight = parts.matrix("weight", *lv.FP8, *_INTEGERS, *FLOATS)
        if parts.has("weight_shape"):  # decompressing leaves it behind
            parts.take("weight_shape", "I32", "I64")
        return weight.shape, lv.plain_levels(weight)
    codes = parts.matrix("weight_packed", "I32", "U8")
    if codes.type.name == "U8":
        kind, bits = scheme.get("type", str, "float"), scheme.get("num_bits", int, 4)
        if (kind.lower(), bits) != ("float", 4):
            raise misfit(codes)
        return (codes.rows, 2 * codes.width), lv.packed_levels(codes, 4, "F4_E2M1")
    rows, width = map(int, numbers(parts.take("weight_shape", "I32", "I64", size=2)).ravel())
    bits = scheme.get("num_bits", int, 8)
    if not 1 <= bits <= 8 or codes.shape != (rows, -(-width * bits // 32)):
        raise Undecodable(f"does not hold {[rows, width]} with {bits} bits, as config.json says")
    unsigned = lv.packed_levels(codes, bits)
    return (rows, width), lambda start, stop: unsigned(start, stop) - np.float32(1 << bits - 1)


def _scales_and_zeros(
    parts: Parts, scheme: Config, settings: Config, shape: lv.Shape
) -> tuple[lv.Rows, lv.Rows | None]:
    scale_name = next(filter(parts.has, SCALES), SCALES[0])
    saved = parts.take(scale_name, *FLOATS, "F8_E4M3", "F8_E8M0", "U8")
    if (size := scheme.get("group_size", int, -1)) > 0:
        setting, block = "group_size", lv.Shape((1, size))
    else:
        setting = "block_structure" if scheme.values.get("block_structure") else "weight_block_size"
        block = block_shape(scheme, setting) or block_shape(settings, setting)
    g_idx = parts.has("weight_g_idx") and parts.take("weight_g_idx", "I32", "I64", size=shape[1])
    # Groups that were never calibrated are -1.
    groups = g_idx and numbers(g_idx).min() != -1 and lv.saved_groups(g_idx, saved.width)

    def spread(tensor: Tensor) -> lv.Rows:
        if not groups:
            return lv.by_blocks(tensor, shape, block, setting)
        if tensor.shape != (shape[0], saved.width):
            raise misfit(tensor)
        return lv.spread(lv.plain_levels(tensor), groups)

    scales = spread(saved)
    if parts.has("weight_global_scale") or saved.type.name == "F8_E4M3":
        scales = lv.with_factor(scales, np.divide, parts.take("weight_global_scale", size=1))
    if not parts.has("weight_zero_point"):
        return scales, None
    zeros = parts.take("weight_zero_point", *_INTEGERS, *lv.FP8, *FLOATS)
    if zeros.type.name == "I32" and zeros.shape != saved.shape:
        zeros = _unpacked_zeros(zeros, saved, scheme.get("num_bits", int, 8))
    if zeros.rows * zeros.width != saved.rows * saved.width:
        raise misfit(zeros)
    return scales, spread(zeros)


def _unpacked_zeros(words: Tensor, scales: Tensor, bits: int) -> Tensor:
    """They are packed down the columns, as [outputs in words, groups]."""
    if not 1 <= bits <= 8 or words.shape != (-(-scales.rows * bits // 32), scales.width):
        raise misfit(words)

    def rows(start: int, stop: int) -> lv.Array:
        return _columns(words, bits)[:, start:stop].T - np.float32(1 << bits - 1)

    return Tensor.computed(words.name, scales.shape, rows)


@remembering(1)
def _columns(words: Tensor, bits: int) -> lv.Array:
    return lv.fields(whole(words).T, bits)


def _rounded(weights: lv.Rows, scales: lv.Rows, zeros: lv.Rows | None, scheme: Config) -> lv.Rows:
    """The levels of a model that is calibrated but not compressed: it rounds on every call."""
    bits, is_float = scheme.get("num_bits", int, 8), scheme.get("type", str, "").lower() == "float"
    if bits not in ((4, 8) if is_float else range(1, 17)):
        raise Undecodable(f"is to be rounded to {bits} bits")

    def rows(start: int, stop: int) -> lv.Array:
        exact = weights(start, stop) / scales(start, stop) + (zeros(start, stop) if zeros else 0)
        if not is_float:
            return np.rint(exact.clip(-(1 << bits - 1), (1 << bits - 1) - 1))
        largest, fraction_bits, finest = (448, 3, -9) if bits == 8 else (6, 1, -1)
        exact = exact.clip(-largest, largest)
        step = np.maximum(np.frexp(exact)[1] - 1 - fraction_bits, finest)  # as a power of two
        return np.ldexp(np.rint(np.ldexp(exact, -step)), step)

    return rows


def _as_bf16(weights: lv.Array) -> lv.Array:
    """The library decodes FP4 to this type, whatever the model's is."""
    bits = weights.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return np.where(np.isnan(weights), weights, rounded.view(np.float32))
