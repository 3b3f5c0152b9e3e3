"""Decodes the matrices of an already quantized checkpoint: FP8, GPTQ and bitsandbytes."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.elements import numbers, whole
from ggufsmith.container import FLOAT_TYPES, Floats, Tensor, remembering
from ggufsmith.errors import Error, warn

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "gptq", "bitsandbytes")
_WAY_OUT = (
    "convert the 16-bit model that it was made from, with --lora if it was fine-tuned in this form"
)
# These serve kernels that quantize activations and the KV cache too.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


class _Parts:
    """The tensors of one module. What a decoder takes is gone from the checkpoint."""

    def __init__(self, tensors: dict[str, Tensor], module: str) -> None:
        self._tensors, self._module = tensors, module

    def has(self, part: str) -> bool:
        return f"{self._module}.{part}" in self._tensors

    def take(self, part: str, *types: str, size: int | None = None) -> Tensor:
        """`types` are by default the floats."""
        if not self.has(part):
            raise ValueError(f"lacks its {part}")
        tensor = self._tensors.pop(f"{self._module}.{part}")
        count = math.prod(tensor.shape)
        fits = tensor.type.name in types if types else tensor.type in FLOAT_TYPES
        if not fits or not count or size not in (None, count):
            raise ValueError(f"has a {part} of {tensor.type} {list(tensor.shape)}")
        return tensor


def check_quantization(config: Config) -> None:
    """Refuse by name, from the config alone, the forms that are not decoded."""
    settings = config.section("quantization_config")
    method = settings.get("quant_method", str, "bitsandbytes").lower()
    form = settings.get("checkpoint_format", str, settings.get("format", str, ""))
    known_forms = {"gptq": ("", "gptq", "gptq_v2"), "compressed-tensors": ("float-quantized",)}
    if method == "gptq" and (bits := settings.get("bits", int)) not in (2, 4, 8):
        form = f"{bits}-bit"
    if settings.values.get("transform_config") or settings.values.get("rotation"):
        known_forms[method], form = (), "rotated"
    if method not in _METHODS or form not in known_forms.get(method, (form,)):
        name = f"{method} {form}".strip()
        raise Error(f"cannot decode weights quantized as {name:.60}", _WAY_OUT, file=config.source)


def decoded(tensors: Mapping[str, Tensor], config: Config, source: object) -> dict[str, Tensor]:
    """Every matrix as floats."""
    check_quantization(config)
    settings = config.section("quantization_config")
    result, methods = dict(tensors), set()
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        parts = _Parts(result, module)
        if tensor.type.name == "F64" and 0 not in tensor.shape:
            result[name] = _narrowed(tensor)
        elif found := _decoder(part, tensor, parts):
            method, decode = found
            try:
                shape, rows = decode(parts, settings)
            except (ValueError, TypeError, LookupError, RecursionError) as error:
                raise Error(
                    f"cannot decode {module}, which is quantized with {method} and {error!s:.200}",
                    _WAY_OUT,
                    file=source,
                ) from error
            result[f"{module}.weight"] = Tensor.computed(f"{module}.weight", shape, rows)
            methods.add(method)
    if not methods:
        return result
    warn(
        f"{source}: its weights were quantized with {' and '.join(sorted(methods))}, and what that "
        f"lost stays lost, on top of any loss here; for a better file, {_WAY_OUT}"
    )
    return {name: t for name, t in result.items() if not name.endswith(_ACTIVATION_SCALES)}


# A matrix's shape, and its rows [start, stop).
Decoded = tuple[tuple[int, ...], Callable[[int, int], NDArray[Any]]]


def _decoder(
    part: str, tensor: Tensor, parts: _Parts
) -> tuple[str, Callable[[_Parts, Config], Decoded]] | None:
    if part == "qweight":
        return "GPTQ", _gptq
    if part != "weight":
        return None
    if tensor.type.name.startswith("F8"):
        return "FP8", _fp8
    if parts.has("SCB"):
        return "bitsandbytes", _bitsandbytes_8
    if parts.has("weight.absmax"):
        return "bitsandbytes", _bitsandbytes_4
    return None


def _narrowed(tensor: Tensor) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        with np.errstate(over="ignore"):  # the encoder refuses what is not finite
            return numbers(tensor, start, stop).astype(np.float32)

    return Tensor.computed(tensor.name, tensor.shape, rows)


@cache
def _fp8_values(type_name: str) -> Floats:
    bits = np.arange(256, dtype=np.uint16)
    if type_name == "F8_E5M2":  # the upper byte of an F16
        return (bits << 8).view(np.float16).astype(np.float32)
    # E4M3's fields, moved into an F16's, whose exponent has a bias larger by 8.
    halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16)
    return np.where(bits & 0x7F == 0x7F, np.nan, halves.astype(np.float32) * 256)


def _fp8(parts: _Parts, settings: Config) -> Decoded:
    """One scale for the matrix, for each row, or for each block; either name multiplies."""
    weight = parts.take("weight", "F8_E4M3", "F8_E5M2")
    scales = parts.take("weight_scale" if parts.has("weight_scale") else "weight_scale_inv")
    grid = (*scales.shape, 1)[:2]
    if block := settings.values.get("weight_block_size"):
        height, width = map(int, block)
    else:  # compressed-tensors has blocks of 128 at ragged edges
        height, width = (
            n // m if n % m == 0 else 128 for n, m in zip(weight.shape, grid, strict=True)
        )
    fits = min(height, width) > 0 and len(weight.shape) == 2 and len(scales.shape) <= 2
    if not fits or grid != (-(-weight.rows // height), -(-weight.width // width)):
        raise ValueError(f"has scales of the shape {list(scales.shape)}")

    def rows(start: int, stop: int) -> Floats:
        by_row = whole(scales).reshape(grid)[np.arange(start, stop) // height]
        values = _fp8_values(weight.type.name)[weight.read(start, stop)]
        return values * by_row[:, np.arange(weight.width) // width]

    return weight.shape, rows


def _bitsandbytes_8(parts: _Parts, settings: Config) -> Decoded:
    weight = parts.take("weight", "I8")
    largest = parts.take("SCB", size=weight.rows)
    if parts.has("weight_format") and numbers(parts.take("weight_format", "U8", size=1)).any():
        raise ValueError("is tiled for one kind of GPU")

    def rows(start: int, stop: int) -> NDArray[Any]:
        return numbers(weight, start, stop) * (whole(largest).reshape(-1, 1)[start:stop] / 127)

    return weight.shape, rows


def _bitsandbytes_4(parts: _Parts, settings: Config) -> Decoded:
    """Codes into a table of 16, high nibble first, with a scale for each run of weights."""
    kind = "fp4" if parts.has("weight.quant_state.bitsandbytes__fp4") else "nf4"
    saved = parts.take(f"weight.quant_state.bitsandbytes__{kind}", "U8")
    state = json.loads(saved.read(0, 1)[0, :4096].tobytes())
    (height, width), block = map(int, state["shape"]), int(state["blocksize"])
    codes = parts.take("weight", "U8", "F16", "BF16", "F32")  # any type may carry the bytes
    if min(height, width, block) < 1 or width % 2 or 2 * codes.nbytes != height * width:
        raise ValueError(f"does not hold its shape, {[height, width]}")
    table, blocks = parts.take("weight.quant_map", size=16), -(-height * width // block)
    nested = "nested_blocksize" in state  # the scales are quantized in their turn
    scales = parts.take("weight.absmax", *["U8"] * nested, size=blocks)
    if nested:
        group, offset = max(1, int(state["nested_blocksize"])), float(state["nested_offset"])
        scale_table = parts.take("weight.nested_quant_map", size=256)
        group_scales = parts.take("weight.nested_absmax", size=-(-blocks // group))

    def rows(start: int, stop: int) -> NDArray[Any]:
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


def _gptq(parts: _Parts, settings: Config) -> Decoded:
    """qweight is [inputs packed into words, outputs]; each input's group has a scale and a zero."""
    if settings.get("quant_method", str, "").lower() != "gptq":
        raise ValueError("has no quantization_config in config.json that says so")
    bits = settings.get("bits", int)
    codes, scales = parts.take("qweight", "I32"), parts.take("scales")
    inputs, outputs = codes.rows * 32 // bits, codes.width
    zeros = parts.take("qzeros", "I32", size=scales.rows * outputs * bits // 32)
    saved_groups = parts.take("g_idx", "I32", size=inputs) if parts.has("g_idx") else None
    groups = numbers(saved_groups) if saved_groups else np.zeros(1)
    in_range = 0 <= groups.min() <= groups.max() < scales.rows
    if scales.width != outputs or outputs * bits % 32 or not in_range:
        raise ValueError("has groups that do not fit its scales")
    size = settings.get("group_size", int, -1)
    size = inputs if size < 1 else size
    if not saved_groups and -(-inputs // size) != scales.rows:
        raise ValueError(f"does not have groups of {size}")
    form = settings.get("checkpoint_format", str, settings.get("format", str, "gptq"))

    def unpacked(words: NDArray[Any]) -> NDArray[Any]:
        fields = words[..., None] >> np.arange(0, 32, bits, dtype=np.int32) & (1 << bits) - 1
        return fields.reshape(len(words), -1)

    def rows(start: int, stop: int) -> NDArray[Any]:
        group = whole(saved_groups).ravel() if saved_groups else np.arange(inputs) // size
        first, per_word = start * bits // 32, 32 // bits
        zero = unpacked(whole(zeros).reshape(scales.rows, -1)[:, first : -(-stop // per_word)])
        zero = zero[:, start % per_word :][:, : stop - start]
        zero = (zero + (form != "gptq_v2")) % (1 << bits)  # the first format stores one less
        levels = unpacked(_codes(codes)[:, start:stop].T) - zero.T[:, group]
        return levels.astype(np.float32) * whole(scales)[:, start:stop].T[:, group]

    return (outputs, inputs), rows


@remembering(1)
def _codes(qweight: Tensor) -> NDArray[Any]:
    """An output's codes are a column, so the whole packed matrix is held: 112 MiB for a 70B."""
    return numbers(qweight)
