"""A quantized checkpoint's matrices, as the library of their format decodes them.

This shares no decoding with checkpoint/packed, so that a mistake there is not made twice. Scales
go to the libraries in float32, as they do when transformers loads a model in that type.
"""

import importlib.metadata
import importlib.util
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ggufsmith.arch.config import Config
from ggufsmith.arch.transforms import joined
from ggufsmith.checkpoint.elements import TORCH_TYPES
from ggufsmith.container import FLOAT_TYPES, Floats, Tensor, remembering
from ggufsmith.errors import Error
from ggufsmith.quantities import release_of

# From a module's name, its torch tensors and the quantization_config, to [outputs, inputs].
Unpack = Callable[[str, dict[str, Any], Mapping[str, Any]], Any]
_DTYPES = {type: name.removeprefix("torch.") for name, type in TORCH_TYPES.items()}
_OWN_PART = re.compile(r"(.*?)\.(weight\..+|[^.]+)")  # bitsandbytes' parts have dots


def library_matrices(stored: Mapping[str, Tensor], config: Config) -> tuple[dict[str, Tensor], str]:
    """The packed matrices, and who decoded them. There are none unless a library reads them all."""
    settings = config.section("quantization_config").values
    modules = defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in stored.items():
        if found := _OWN_PART.fullmatch(name):
            modules[found[1]][found[2]] = tensor
    packed = {m: own for m, parts in modules.items() if (own := _library(parts, settings))}
    libraries = sorted({library for library, _ in packed.values()})
    for library in libraries:
        if not importlib.util.find_spec(library.replace("-", "_")):
            return {}, f"decoded by ggufsmith, since {library} is not installed"
    names = " and ".join(f"{name} {_version(name)}" for name in libraries)
    matrices, shapes = dict[str, Tensor](), dict[object, tuple[int, ...]]()
    for module, (_, unpack) in packed.items():
        matrix = _LibraryMatrix(module, modules[module], settings, unpack, names)
        # One of each kind is tried now. That gives its shape, and shows what cannot be read.
        kind = re.sub(r"\d+", "", module), *((n, t.type, t.shape) for n, t in matrix.parts.items())
        try:
            shapes[kind] = shapes.get(kind) or _values(matrix).shape
        except Error as error:
            return {}, f"decoded by ggufsmith, since {error.cause}"
        name = f"{module}.weight"
        matrices[name] = Tensor.computed(name, shapes[kind], partial(_rows, matrix, False))
        if _made_linear(module, unpack, modules, config):
            matrices[name] = Tensor.computed(name, shapes[kind][::-1], partial(_rows, matrix, True))
    if stacks := _mxfp4_stacks(stored):
        return matrices | stacks, f"decoded by {names + ' and ' * bool(names)}transformers"
    return matrices, names and f"decoded by {names}"


def _mxfp4_stacks(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """gpt-oss's, [experts, inputs, outputs]."""

    def unpack(module: str, parts: dict[str, Any], settings: Mapping[str, Any]) -> Any:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = parts["blocks"][None], parts["scales"][None].view(torch.uint8)
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0]

    def stack(name: str) -> Tensor:
        blocks, scales = stored[f"{name}_blocks"], stored[f"{name}_scales"]
        count, outputs, groups = scales.shape
        parts = ({"blocks": blocks[i], "scales": scales[i]} for i in range(count))
        experts = (_LibraryMatrix(name, own, {}, unpack, "transformers") for own in parts)
        shape = 32 * groups, outputs
        return joined(
            [Tensor.computed(name, shape, partial(_rows, x, False)) for x in experts], count
        )

    packed = (name.removesuffix("_blocks") for name in stored if name.endswith("_proj_blocks"))
    return {name: stack(name) for name in packed}


def _library(parts: Mapping[str, Tensor], settings: Mapping[str, Any]) -> tuple[str, Unpack] | None:
    method = str(settings.get("quant_method")).lower()
    type = parts["weight"].type.name if "weight" in parts else ""
    if "qweight" in parts:
        is_awq = method == "awq" or "awq" in str(settings.get("packing_format"))
        return "auto-round", _awq if is_awq else _gptq
    if "SCB" in parts or "weight.absmax" in parts:
        return "bitsandbytes", _bitsandbytes
    if type == "U32":
        return "mlx", _mlx
    if method == "compressed-tensors" and ("weight_scale" in parts or type.startswith("F8")):
        return "compressed-tensors", _compressed_tensors
    if type.startswith("F8") or "weight_scale" in parts:
        return "torch", _torch
    return None


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "of no known version"


def _made_linear(
    module: str, unpack: Unpack, modules: Mapping[str, Mapping[str, Tensor]], config: Config
) -> bool:
    """Whether one of GPT-2's Conv1D, which are [inputs, outputs], was saved as a Linear."""
    family = f"{config.values.get('model_type')} {config.values.get('architectures')}"
    if "gpt2" not in family.lower() or not module.endswith((".c_attn", ".c_proj", ".c_fc")):
        return False
    if unpack not in (_compressed_tensors, _torch):
        return True
    qkv = (parts for name, parts in modules.items() if name.endswith(".c_attn"))
    weights = (parts.get("weight") or parts.get("weight_packed") for parts in qkv)
    return any(weight.rows > config.get("n_embd", int) for weight in weights if weight)


@dataclass(frozen=True, eq=False)
class _LibraryMatrix:
    module: str
    parts: Mapping[str, Tensor]
    settings: Mapping[str, Any]
    unpack: Unpack
    library: str


def _rows(matrix: _LibraryMatrix, turned: bool, start: int, stop: int) -> Floats:
    return (_values(matrix).T if turned else _values(matrix))[start:stop]


@remembering(1)
def _values(matrix: _LibraryMatrix) -> Floats:
    try:
        tensors = {name: _loaded(name, part) for name, part in matrix.parts.items() if part.nbytes}
        with torch.no_grad():
            return matrix.unpack(matrix.module, tensors, matrix.settings).float().numpy()
    except Error:
        raise
    except Exception as error:  # each library has its own, and an old torch lacks some types
        reason = " ".join(str(error).split())
        raise Error(
            f"{matrix.library} cannot read {matrix.module} ({reason:.160})",
            "verify against the 16-bit model that it was made from",
        ) from error


def _loaded(name: str, tensor: Tensor) -> Any:
    stored = torch.from_numpy(np.array(tensor.read(0, tensor.rows)))
    loaded = stored.view(getattr(torch, _DTYPES[tensor.type])).reshape(tensor.shape)
    # bitsandbytes may keep a weight's codes in a float type.
    is_float = tensor.type in FLOAT_TYPES or tensor.type.name == "F64"
    return loaded.float() if is_float and name != "weight" else loaded


def _torch(module: str, parts: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    """FP8's formats have no decoder but torch's cast, and a product by blocks."""
    if parts["weight"].dtype == torch.uint8:
        raise ValueError("it has no cast from ModelOpt's 4 bits")
    weight = parts["weight"].float()
    names = ("weight_scale", "weight_scale_inv", "qscale_weight", "scale")
    scales = next(parts[name] for name in names if name in parts)
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    scales = scales.float().reshape(len(scales), -1)
    for axis, block in enumerate(settings.get("weight_block_size") or (0, 0)):
        length, count = weight.shape[axis], scales.shape[axis]
        if count not in (1, length):
            even = length // count if length % count == 0 else 1 << (length // count).bit_length()
            scales = scales.repeat_interleave(int(block) or even, axis).narrow(axis, 0, length)
    inverse = settings.get("weight_scale_semantics") == "inverse"
    return weight / scales if inverse else weight * scales


def _compressed_tensors(module: str, parts: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.utils import match_targets

    if "weight_g_idx" in parts:
        raise ValueError("it has dropped weight_g_idx")
    config = QuantizationConfig.model_validate(dict(settings))
    by_target = {t: scheme for scheme in config.config_groups.values() for t in scheme.targets}
    kind = torch.nn.Embedding if re.search("embed|wte|wpe", module) else torch.nn.Linear
    scheme = by_target[match_targets(module, kind(1, 1, device="meta"), by_target)[0]]
    weight = parts.get("weight")
    if weight is not None and weight.is_floating_point() and weight.element_size() > 1:
        if config.quantization_status >= QuantizationStatus.COMPRESSED:
            return weight
        zeros, factor = parts.get("weight_zero_point"), parts.get("weight_global_scale")
        scales = parts["weight_scale"].float()
        return fake_quantize(weight.float(), scales, zeros, scheme.weights, global_scale=factor)
    block = scheme.weights.block_structure
    if block and release_of(_version("compressed-tensors")) < (0, 19):
        shape = parts["weight_shape"] if weight is None else weight.shape
        if np.remainder(shape, block).any():
            raise ValueError("before 0.19 it misplaces blocks that do not divide a matrix")
    form = scheme.format or config.format
    if form in ("dense", "fakequant", "mixed-precision"):
        form = infer_module_format(kind, scheme)
    compressor = BaseCompressor.get_value_from_registry(getattr(form, "value", form))
    return compressor.decompress(parts, scheme)["weight"]


def _bitsandbytes(module: str, parts: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    import bitsandbytes.functional as bnb

    if "SCB" in parts:
        return bnb.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    saved = {name: part for name, part in parts.items() if name.startswith("weight.")}
    state = bnb.QuantState.from_dict(saved, torch.device("cpu"))
    # As one row, since its CPU kernel misreads a matrix whose blocks run across rows.
    shape, state.shape, state.dtype = state.shape, (1, state.shape.numel()), torch.float32
    codes = parts["weight"].view(torch.uint8).reshape(-1, 1)
    return bnb.dequantize_4bit(codes, state).reshape(shape)


def _mlx(module: str, parts: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    mx = importlib.import_module("mlx.core")
    own = settings[module] if isinstance(settings.get(module), dict) else settings
    arrays = [mx.array(parts[n].numpy()) for n in ("weight", "scales", "biases") if n in parts]
    options = {name: own[name] for name in ("group_size", "bits", "mode") if name in own}
    return torch.from_numpy(np.array(mx.dequantize(*arrays, **options).astype(mx.float32)))


def _awq(module: str, parts: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    """AutoAWQ no longer imports beside transformers; AutoRound reads its files on a CPU."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    if "gemv" in [str(settings.get(name)).lower() for name in ("version", "format")]:
        raise ValueError("it does not have AWQ's gemv")
    codes, scales = parts["qweight"], parts["scales"]
    return dequantize_gemm(codes, parts["qzeros"], scales, 4, len(codes) // len(scales)).T


def _gptq(module: str, parts: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    """AutoRound's layers read GPTQ on a CPU. They decode only in order to multiply."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    forms = [settings.get(name) for name in ("packing_format", "checkpoint_format", "format")]
    less_one = next(filter(None, forms), "") not in (
        "gptq_v2",
        "auto_round",
        "auto_round:gptqmodel",
    )
    if less_one and "gptqmodel" in str(settings.get("meta")) and not settings.get("sym", True):
        raise ValueError("it does not have GPTQModel's way with asymmetric zeros")
    groups, outputs = parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // outputs
    inputs = 32 * len(parts["qweight"]) // bits
    size = settings.get("group_size") or -1
    size = size if -(-inputs // size) == groups else inputs // groups
    group = parts.get("g_idx", torch.arange(inputs) // size).long()
    kind, bands = (qlinear_torch_zp if less_one else qlinear_torch).QuantLinear, []
    # By bands of 256 inputs, to keep the identity small, and with a group for each input.
    for codes, own in zip(parts["qweight"].split(8 * bits), group.split(256), strict=True):
        layer = kind(bits, 1, len(own), outputs, bias=False)
        layer.qweight, layer.qzeros, layer.scales = (
            codes,
            parts["qzeros"][own],
            parts["scales"][own],
        )
        bands.append(layer(torch.eye(len(own))))
    return torch.cat(bands).T
