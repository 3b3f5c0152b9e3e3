"""One matrix in each packed format: its stored parts, and the values that they stand for."""

import json

import bitsandbytes.functional as bnb
import mlx.core as mx
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from safetensors.torch import load_file

from ggufsmith.quant.codec import floats
from support.tiny import FIXTURES

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}
FP8 = {"quant_method": "fp8"}
COMPRESSED = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
E4M3 = torch.float8_e4m3fn
SAVED = sorted(path.stem for path in (FIXTURES / "packed").glob("*.safetensors"))


TENSOR, CHANNEL, GROUP = {"strategy": "tensor"}, {"strategy": "channel"}, {"group_size": 32}
BLOCK, SKEWED = {"strategy": "block", "block_structure": [32, 64]}, {"symmetric": False}


def matrix(rows=40, width=96):
    """With rows and columns of many sizes, so that no two scales are the same."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(rows, 1, generator=generator) + torch.rand(width, generator=generator)
    return torch.randn(rows, width, generator=generator) * sizes


def by_sevens(tensor):
    starts = range(0, tensor.rows, 7)
    return np.concatenate([floats(tensor, top, min(top + 7, tensor.rows)) for top in starts])


def saved(name):
    """A module's parts, its settings and its matrix, from fixtures/packed/write.py."""
    path = FIXTURES / "packed" / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    parts = {name.removeprefix("m."): value for name, value in load_file(path).items()}
    return parts, settings, parts.pop("decoded")


def fp8(dtype, block, scale_name):
    def pack(weight):
        height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        largest = torch.nn.functional.max_pool2d(
            weight.abs()[None], (height, width), ceil_mode=True
        )
        scales = largest[0] / torch.finfo(dtype).max
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(dtype)
        parts = {"weight": codes, scale_name: scales.squeeze() if scales.numel() == 1 else scales}
        return parts | {"input_scale": torch.tensor(1.0)}, codes.float() * spread

    return pack


def scheme_of(weights):
    if isinstance(weights, str):
        return preset_name_to_scheme(weights, ["Linear"])
    return QuantizationScheme(targets=["Linear"], weights=weights)


def calibrated(weight, arguments):
    """A weight with the scales and zeros that the library finds for its extremes."""
    block = {
        "tensor": weight.shape,
        "block": arguments.block_structure,
        "channel": (1, weight.shape[1]),
    }.get(arguments.strategy, (1, arguments.group_size))
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    if arguments.strategy == "tensor":
        low, high = low[0], high[0]
    parts = {"weight": weight}
    if arguments.strategy == "tensor_group":
        parts["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(low, high, arguments, parts.get("weight_global_scale"))
    return parts | {"weight_scale": scales, "weight_zero_point": zeros}


def compressed(form, weights, weight):
    scheme, compressor = scheme_of(weights), BaseCompressor.get_value_from_registry(form)
    parts = compressor.compress(calibrated(weight, scheme.weights), scheme)
    settings = COMPRESSED | {"format": form, "config_groups": {"a": scheme.model_dump(mode="json")}}
    return parts, settings, compressor.decompress(parts, scheme)["weight"].float()


def bitsandbytes_4(weight, **options):
    # Flat, since its CPU kernel misreads a matrix whose blocks run across rows.
    codes, state = bnb.quantize_4bit(weight.reshape(1, -1), **options)
    values, state.shape = bnb.dequantize_4bit(codes, state), weight.shape
    parts = {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
    return parts | {"weight": codes}, values.reshape(weight.shape)


def bitsandbytes_8(weight):
    codes, largest, _ = bnb.int8_vectorwise_quant(weight.half())
    parts = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, bnb.int8_vectorwise_dequant(codes, largest)


def mlx(weight, **options):
    arrays = mx.quantize(mx.array(weight.contiguous().numpy()), **options)
    truth = np.array(mx.dequantize(*arrays, **options).astype(mx.float32))
    parts = zip(("weight", "scales", "biases"), map(np.array, arrays), strict=False)
    return {name: torch.from_numpy(part) for name, part in parts}, torch.from_numpy(truth)


def mlx_4(weight):
    return mlx(weight, bits=4, group_size=32)


def words(fields, bits):
    shifted = fields.reshape(len(fields), -1, 32 // bits) << torch.arange(0, 32, bits)
    return torch.from_numpy(shifted.sum(-1).numpy().astype(np.uint32).view(np.int32))


def on_grid(weight):
    """Levels [outputs, inputs] around a zero of 8, scales [groups, outputs], and their product."""
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    levels = (groups / scales).round()
    return levels.flatten(1).long() + 8, scales[..., 0].T, (levels * scales).flatten(1)


def gptq(weight):
    levels, scales, truth = on_grid(weight)
    zeros = words(torch.full(scales.shape, 7), 4)
    return {"qweight": words(levels, 4).T, "qzeros": zeros, "scales": scales}, truth


def awq(weight):
    levels, scales, truth = on_grid(weight)
    codes = words(levels.T.unflatten(1, (-1, 4, 2)).transpose(2, 3), 4)
    return {
        "qweight": codes,
        "qzeros": words(torch.full(scales.shape, 8), 4),
        "scales": scales,
    }, truth
