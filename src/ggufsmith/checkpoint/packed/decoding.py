"""Finds the packed matrices of a checkpoint by their tensors, and hands each to its format."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.transforms import transposed
from ggufsmith.checkpoint.elements import numbers
from ggufsmith.checkpoint.packed import (
    awq,
    bitsandbytes,
    compressed,
    fp8,
    gptq,
    mlx,
    modelopt,
    mxfp4,
)
from ggufsmith.checkpoint.packed.levels import FP8, Decoded, Rows, Shape
from ggufsmith.checkpoint.packed.parts import WAY_OUT, Parts, Undecodable
from ggufsmith.checkpoint.packed.settings import (
    check_quantization,
    is_awq,
    method_of,
    quantizes_activations,
)
from ggufsmith.container import FLOAT_TYPES, Tensor
from ggufsmith.errors import Error, warn

# These serve kernels that quantize activations and the KV cache too.
_ACTIVATION_PART = re.compile(
    r"\.(?:(?:input|output|activation|q|k|v|kv|prob_output)_(?:global_)?(?:scale|zero_point)"
    r"|input_scale_ub|qscale_act)$"
)
_PACKED_PART = re.compile(r"\.(?:scales|qzeros|weight_(?:packed|scale|scale_inv)|compressed)$")
_CONV1D = re.compile(r"\.(?:attn|mlp)\.c_(?:attn|proj|fc)\.weight$")
_MAKES_LINEAR = {"GPTQ", "AWQ", "bitsandbytes", "MLX"}


def decoded(tensors: Mapping[str, Tensor], config: Config, source: object) -> dict[str, Tensor]:
    """Every matrix as floats."""
    check_quantization(config)
    settings = config.section("quantization_config")
    result, methods = dict(tensors), dict[str, str]()
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        parts, weight = Parts(result, module), f"{module}.weight"
        if name not in result or weight in methods:
            continue
        if tensor.type.name == "F64" and 0 not in tensor.shape:
            result[name] = _computed(name, tensor.shape, partial(numbers, tensor))
        elif module.endswith(".experts") and part.endswith(mxfp4.BLOCKS):  # which is the original
            try:
                stack = mxfp4.repacked(parts, part.removesuffix(mxfp4.BLOCKS))
            except Undecodable as error:
                raise _refusal(module, "MXFP4", str(error), source, error.way_out) from error
            result[stack.name] = stack
        elif found := _decoder(part, parts, settings):
            methods[weight], decode = found
            try:
                result[weight] = _computed(weight, *decode(parts, settings))
            except Undecodable as error:
                raise _refusal(module, found[0], str(error), source, error.way_out) from error
            except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
                raise _refusal(module, found[0], f"is damaged ({error})", source) from error
    dropped = list(filter(_ACTIVATION_PART.search, result)) if methods or settings.values else []
    for name in dropped:
        del result[name]
    _refuse_the_rest(result, methods, method_of(settings), source)
    activations = "the quantization of its activations is dropped, as a GGUF file has none"
    if methods:
        also = f"; {activations}" if dropped or quantizes_activations(config) else ""
        warn(
            f"{source}: its weights were quantized with {' and '.join(sorted({*methods.values()}))}"
            f", and what that lost stays lost, on top of any loss here{also}; for a better file, "
            + WAY_OUT
        )
    elif dropped:
        warn(f"{source}: {activations}")
    return result | {name: transposed(result[name]) for name in _turned(result, methods, config)}


def _decoder(
    part: str, parts: Parts, settings: Config
) -> tuple[str, Callable[[Parts, Config], Decoded]] | None:
    method, stored = method_of(settings), parts.type(part)
    if part == "qweight":
        name = "AWQ" if is_awq(settings) else "GPTQ" if method else "GPTQ or AWQ"
        return name, awq.decode if name == "AWQ" else gptq.decode
    if part == "weight_packed" and method == "compressed-tensors":
        return method, compressed.decode
    if part != "weight":
        return None
    if parts.has("SCB"):
        return "bitsandbytes", bitsandbytes.decode_8_bit
    if parts.has("weight.absmax"):
        return "bitsandbytes", bitsandbytes.decode_4_bit
    if stored == "U32":
        return "MLX", mlx.decode
    if method == "compressed-tensors" and (stored in FP8 or parts.has("weight_scale")):
        return method, compressed.decode
    if stored in FP8:
        return "FP8", fp8.decode
    if method.startswith("modelopt") and stored in ("I8", "U8"):
        return "ModelOpt", modelopt.decode
    return None


def _computed(name: str, shape: Shape, rows: Rows) -> Tensor:
    def quietly(start: int, stop: int) -> np.ndarray:
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            return rows(start, stop).astype(np.float32, copy=False)

    return Tensor.computed(name, shape, quietly)


def _refuse_the_rest(
    tensors: dict[str, Tensor], methods: dict[str, str], method: str, source: object
) -> None:
    """What no format took would otherwise be reported as a tensor that the config lacks."""
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        used = methods.get(f"{module}.weight")
        is_codes = part == "weight" and tensor.type not in FLOAT_TYPES and 0 not in tensor.shape
        is_extra = (used and part not in ("weight", "bias")) or name.endswith("pre_quant_scale")
        if is_codes or is_extra or _PACKED_PART.search(name):
            named = used or method or "a method that config.json does not name"
            cause = f"has a {part} of {tensor.type}, which is not implemented"
            raise _refusal(module, named, cause, source)


def _turned(tensors: dict[str, Tensor], methods: dict[str, str], config: Config) -> list[str]:
    """GPT-2's matrices are [inputs, outputs], except those that a library made into Linears."""
    if "gpt2" not in str([config.values.get(k) for k in ("model_type", "architectures")]).lower():
        return []
    names = [name for name in tensors if _CONV1D.search(name) and len(tensors[name].shape) == 2]
    if "MLX" in methods.values():  # its GPT-2 has only Linears, packed or not
        return [name for name in names if 0 not in tensors[name].shape]
    packed = [name for name in names if name in methods]
    # The other formats say nothing of it, but QKV has three times as many outputs as inputs.
    tall = any(tensors[name].rows > tensors[name].width for name in packed if ".c_attn." in name)
    return [name for name in packed if tall or methods[name] in _MAKES_LINEAR]


def _refusal(module: str, method: str, cause: str, source: object, way_out: str = WAY_OUT) -> Error:
    line = f"cannot decode {module}, which is quantized with {method} and {cause:.200}"
    return Error(line, way_out, file=source)
