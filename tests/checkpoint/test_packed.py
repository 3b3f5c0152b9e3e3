"""Checkpoints that are quantized already, against the libraries that made them."""

import json
import random
import re

import bitsandbytes.functional as bnb
import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from safetensors.torch import load_file

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.packed import decoded, with_quantization
from ggufsmith.checkpoint.safetensors import read_safetensors
from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error
from ggufsmith.evaluate.verify.unpacking import library_matrices
from ggufsmith.quant.codec import floats
from support.command import refusal
from support.edits import converted, load_state, same_model, save_state, with_state
from support.tiny import FIXTURES, tiny

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}
FP8 = {"quant_method": "fp8"}
COMPRESSED = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
E4M3 = torch.float8_e4m3fn
SAVED = sorted(path.stem for path in (FIXTURES / "packed").glob("*.safetensors"))


@pytest.fixture(autouse=True)
def _ragged_blocks(monkeypatch):
    """Blocks of rows that end inside the packed words and the scales' blocks."""
    monkeypatch.setattr(
        Tensor, "row_blocks", lambda self, *_, whole=Tensor.row_blocks, **__: whole(self, 1300)
    )


def matrix(rows=40, width=96):
    """With rows and columns of many sizes, so that no two scales are the same."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(rows, 1, generator=generator) + torch.rand(width, generator=generator)
    return torch.randn(rows, width, generator=generator) * sizes


@pytest.fixture
def opened(tmp_path):
    """The arguments of `decoded`, for one module `m`."""

    def open_module(parts, settings):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_state({f"m.{part}": value for part, value in parts.items()}, path)
        return read_safetensors(path), Config("config.json", {"quantization_config": settings})

    return open_module


def by_sevens(tensor):
    starts = range(0, tensor.rows, 7)
    return np.concatenate([floats(tensor, top, min(top + 7, tensor.rows)) for top in starts])


@pytest.fixture
def decodes(opened):
    """To the last bit; and so does verify's reference, where `library` gives it."""

    def check(parts, settings, truth, library=None, tolerance=0):
        stored, config = opened(parts, settings)
        ours = decoded(stored, config, "source")
        assert [name for name in ours if name != "m.bias"] == ["m.weight"]
        np.testing.assert_allclose(by_sevens(ours["m.weight"]), truth, rtol=0, atol=tolerance)
        if library:
            theirs, phrase = library_matrices(stored, config)
            assert phrase.startswith(f"decoded by {library} ")
            np.testing.assert_array_equal(by_sevens(theirs["m.weight"]), truth)

    return check


@pytest.fixture
def refused(opened):
    def line(parts, settings):
        with pytest.raises(Error) as caught:
            decoded(*opened(parts, settings), "source")
        return str(caught.value)

    return line


def saved(name):
    """A module's parts, its settings and its matrix, from fixtures/packed/write.py."""
    path = FIXTURES / "packed" / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    parts = {name.removeprefix("m."): value for name, value in load_file(path).items()}
    return parts, settings, parts.pop("decoded")


@pytest.mark.parametrize("name", SAVED)
def test_what_other_libraries_wrote(decodes, name):
    decodes(*saved(name))


def without(parts, name):
    return {part: value for part, value in parts.items() if part != name}


# FP8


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


@pytest.mark.parametrize(
    ("dtype", "block", "name", "settings"),
    [
        (E4M3, (32, 64), "weight_scale_inv", {"weight_block_size": [32, 64]}),  # not 20 by 48
        (E4M3, (8, 32), "weight_scale_inv", {}),
        (E4M3, (0, 0), "weight_scale", {"weight_block_size": None}),
        (E4M3, (1, 0), "weight_scale", {"quant_method": "fbgemm_fp8"}),
        (E4M3, (0, 0), "weight_scale", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        (E4M3, (0, 0), "qscale_weight", {}),
    ],
)
def test_fp8(decodes, dtype, block, name, settings):
    parts, truth = fp8(dtype, block, name)(matrix())
    decodes(parts, FP8 | settings, truth, "torch")


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu])
def test_every_fp8_code_and_scale(decodes, name, scale_type):
    codes = torch.arange(256, dtype=torch.uint8)
    weight, scales = codes.repeat(256, 1).view(getattr(torch, f"float8_{name}")), codes[:, None]
    truth = weight.float() * scales.view(torch.float8_e8m0fnu).float()
    decodes({"weight": weight, "weight_scale_inv": scales.view(scale_type)}, FP8, truth, "torch")


def test_a_block_shape_is_never_guessed(decodes, refused):
    parts, truth = fp8(E4M3, (128, 128), "weight_scale_inv")(matrix(192, 256))
    assert "set the weight_block_size" in refused(parts, FP8)
    assert "weight_block_size of 64" in refused(parts, FP8 | {"weight_block_size": [64, 64]})
    decodes(parts, FP8 | {"weight_block_size": [128, 128]}, truth)
    parts, _ = fp8(E4M3, (30, 0), "weight_scale_inv")(matrix(70))
    assert "set the weight_block_size" in refused(parts, FP8)


def test_fp8_is_never_cast_without_its_scales(refused):
    assert "FP8 and lacks its weight_scale" in refused({"weight": matrix().to(E4M3)}, None)


def test_modelopts_int8(decodes, refused):
    parts = {"weight": (matrix() * 9).to(torch.int8), "weight_scale": matrix()[:, 0]}
    settings = {"quant_method": "modelopt"}
    decodes(parts, settings, parts["weight"] * parts["weight_scale"][:, None], "torch")
    assert "pre_quant_scale" in refused(parts | {"pre_quant_scale": matrix()[0]}, settings)


# compressed-tensors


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


TENSOR, CHANNEL, GROUP = {"strategy": "tensor"}, {"strategy": "channel"}, {"group_size": 32}
BLOCK, SKEWED = {"strategy": "block", "block_structure": [32, 64]}, {"symmetric": False}


@pytest.mark.parametrize(
    ("form", "weights", "shape"),
    [
        ("float-quantized", "FP8_BLOCK", (192, 576)),
        ("float-quantized", "FP8_DYNAMIC", ()),
        *(("naive-quantized", how | {"type": "float"}, ()) for how in (TENSOR, GROUP, BLOCK)),
        *(("int-quantized", how, ()) for how in (TENSOR, CHANNEL, GROUP | SKEWED, BLOCK | SKEWED)),
        ("naive-quantized", GROUP | {"num_bits": 4}, ()),
        *(("pack-quantized", GROUP | SKEWED | {"num_bits": bits}, ()) for bits in range(2, 9)),
        *(("pack-quantized", how | SKEWED | {"num_bits": 4}, ()) for how in (TENSOR, BLOCK)),
        *(("pack-quantized", CHANNEL | {"num_bits": bits}, (35, 75)) for bits in (3, 4, 8)),
        ("pack-quantized", CHANNEL | SKEWED | {"num_bits": 4}, (35, 75)),
        ("nvfp4-pack-quantized", "NVFP4A16", ()),
        ("mxfp4-pack-quantized", "MXFP4A16", ()),
        ("mxfp8-quantized", "MXFP8", ()),
    ],
)
def test_compressed_tensors(decodes, form, weights, shape):
    decodes(*compressed(form, weights, matrix(*shape)), "compressed-tensors")


def test_zeros_that_an_older_release_left_unpacked(decodes, refused):
    weights = GROUP | SKEWED | {"num_bits": 4}
    parts, settings, truth = compressed("pack-quantized", weights, matrix())
    zeros = calibrated(matrix(), scheme_of(weights).weights)["weight_zero_point"]
    decodes(parts | {"weight_zero_point": zeros}, settings, truth)
    assert "lacks its weight_zero_point" in refused(without(parts, "weight_zero_point"), settings)


@pytest.mark.parametrize(
    "weights", [GROUP | SKEWED | {"num_bits": 4}, CHANNEL, "FP8_DYNAMIC", "NVFP4A16"]
)
def test_a_calibrated_model_is_rounded_as_the_library_runs_it(decodes, refused, weights):
    scheme = scheme_of(weights)
    parts = calibrated(matrix(), scheme.weights)
    parts["weight"] = weight = 1.2 * matrix()  # so that some are clipped
    scales, zeros, factor = (
        parts.get(f"weight_{n}") for n in ("scale", "zero_point", "global_scale")
    )
    truth = fake_quantize(weight, scales, zeros, scheme.weights, global_scale=factor)
    settings = COMPRESSED | {"config_groups": {"a": scheme.model_dump(mode="json")}}
    decodes(parts, settings | {"quantization_status": "frozen"}, truth, "compressed-tensors")
    decodes(parts, settings | {"quantization_status": "decompressed"}, weight, "compressed-tensors")
    assert "weights or their levels" in refused(parts, settings | {"format": "int-quantized"})


@pytest.mark.parametrize("compress", [True, False])
def test_several_schemes_in_one_model_as_transformers_loads_it(tmp_path, caplog, compress):
    weights = {
        "Linear": GROUP | {"num_bits": 4},
        "re:.*(q|k)_proj$": BLOCK | {"type": "float"},
        "model.layers.1.self_attn.q_proj": CHANNEL | SKEWED | {"num_bits": 3},
    }
    if not compress:  # transformers cannot load a packed embedding
        weights["Embedding"] = CHANNEL
    groups = {
        f"group_{i}": {"targets": [t], "weights": w} for i, (t, w) in enumerate(weights.items())
    }
    config = QuantizationConfig(
        config_groups=groups, ignore=["lm_head"], quantization_status="frozen"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny().folder)
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            for name, value in calibrated(module.weight.data, scheme.weights).items():
                getattr(module, name).data = value
    settings = config.model_dump(mode="json")
    if compress:
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        settings = compressor.quantization_config.model_dump(mode="json")
    packed = with_state(tiny(), tmp_path / "a", model.state_dict(), quantization_config=settings)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(packed, dtype=torch.float32)
    plain = load_state(tiny().folder)
    with torch.no_grad():
        loaded(torch.tensor([[0]]))  # it decompresses on its first call
        for name, module in loaded.named_modules():
            if isinstance(module, torch.nn.Linear):
                plain[f"{name}.weight"] = module(torch.eye(module.in_features)).T
            elif isinstance(module, torch.nn.Embedding):
                plain[f"{name}.weight"] = module(torch.arange(module.num_embeddings))
    assert same_model(converted(packed), converted(with_state(tiny(), tmp_path / "b", plain)))
    assert "stays lost" in caplog.text
    assert "activations" not in caplog.text


def test_a_target_cannot_hang_the_matching(refused):
    parts, settings, _ = compressed("int-quantized", CHANNEL, matrix())
    settings["config_groups"]["b"] = {"targets": ["re:(.*)*x"], "weights": GROUP}
    assert "write the modules' names out" in refused(parts, settings)


@pytest.mark.parametrize("weights", ["W8A8", "FP8_DYNAMIC"])
def test_dropping_the_quantization_of_activations_is_said(decodes, caplog, weights):
    decodes(*compressed("naive-quantized", weights, matrix()))
    assert "activations is dropped" in caplog.text


def test_a_model_with_only_its_cache_quantized(decodes, caplog):
    decodes({"weight": matrix(), "k_scale": torch.ones(1)}, COMPRESSED, matrix())
    assert "activations is dropped" in caplog.text
    assert "stays lost" not in caplog.text


# bitsandbytes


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


@pytest.mark.parametrize(
    "options",
    [
        {"quant_type": "nf4"},
        {"quant_type": "nf4", "compress_statistics": True, "quant_storage": torch.bfloat16},
        {"quant_type": "fp4", "blocksize": 128},
    ],
    ids=["nf4", "nested", "fp4"],
)
def test_bitsandbytes_4_bit(decodes, options):
    parts, truth = bitsandbytes_4(matrix() / 8, **options)
    decodes(parts, {"quant_method": "bitsandbytes"}, truth, "bitsandbytes", tolerance=2e-7)


def test_bitsandbytes_8_bit(decodes):
    parts, truth = bitsandbytes_8(matrix() / 8)
    decodes(parts, {"load_in_8bit": True}, truth, "bitsandbytes", tolerance=2e-7)


# MLX


def mlx(weight, **options):
    arrays = mx.quantize(mx.array(weight.contiguous().numpy()), **options)
    truth = np.array(mx.dequantize(*arrays, **options).astype(mx.float32))
    parts = zip(("weight", "scales", "biases"), map(np.array, arrays), strict=False)
    return {name: torch.from_numpy(part) for name, part in parts}, torch.from_numpy(truth)


@pytest.mark.parametrize(
    "options",
    [
        *({"bits": bits, "group_size": 32} for bits in (2, 3, 4, 5, 6, 8)),
        {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    ],
    ids=str,
)
def test_mlx(decodes, options):
    parts, truth = mlx(matrix(), **options)
    decodes(parts, options, truth, "mlx")
    decodes(parts, {"bits": 8, "group_size": 64, "mode": "mxfp8", "m": options}, truth, "mlx")


def test_mlx_with_the_wrong_settings_or_none(refused):
    parts, _ = mlx(matrix(), bits=4, group_size=32)
    assert "MLX and has no quantization" in refused(parts, None)
    assert "groups of 32 with 8 bits" in refused(parts, {"bits": 8, "group_size": 32})
    assert "MLX and is in the mode other" in refused(parts, {"bits": 4, "mode": "other"})


# GPTQ and AWQ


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


def test_groups_that_either_of_two_settings_would_fit(refused):
    parts, _ = gptq(matrix(32, 64))
    assert "both 32 and 48" in refused(parts, GPTQ | {"dynamic": {"x": {"group_size": 48}}})


def test_the_three_bit_zeros_of_an_old_gptqmodel(refused):
    parts, settings, _ = saved("gptqmodel-3-bit-gptq")
    parts["qzeros"].zero_()
    assert "old GPTQModel" in refused(parts, settings | {"sym": True})


# Whole checkpoints


def packed_and_plain(tmp_path, pack, model="llama", matrices="_proj", turn=False, **config):
    """`pack` gives a matrix's stored parts, and the values that they stand for."""
    packed, plain = {}, load_state(tiny(model).folder)
    for name, weight in list(plain.items()):
        if weight.ndim == 2 and re.search(matrices, name):
            parts, values = pack(weight.T.contiguous() if turn else weight)
            plain[name] = values.T if turn else values
            packed |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            packed[name] = weight
    return (
        with_state(tiny(model), tmp_path / "packed", packed, **config),
        with_state(tiny(model), tmp_path / "plain", plain),
    )


def mlx_4(weight):
    return mlx(weight, bits=4, group_size=32)


@pytest.mark.parametrize(
    ("pack", "settings", "turn"),
    [
        (gptq, GPTQ, True),
        (awq, AWQ, True),
        (mlx_4, {"bits": 4, "group_size": 32}, True),
        (bitsandbytes_4, {"quant_method": "bitsandbytes"}, True),
        (bitsandbytes_8, {"quant_method": "bitsandbytes"}, True),
        (fp8(E4M3, (1, 0), "weight_scale"), FP8, True),
        (fp8(E4M3, (1, 0), "weight_scale"), FP8, False),
    ],
)
def test_gpt2s_conv1d(tmp_path, pack, settings, turn):
    packed, plain = packed_and_plain(
        tmp_path, pack, "gpt2", r"\.c_", turn, quantization_config=settings
    )
    assert same_model(converted(packed), converted(plain), tolerance=2e-7)
    config = Config("config.json", tiny("gpt2").config | {"quantization_config": settings})
    theirs, _ = library_matrices(read_safetensors(packed / "model.safetensors"), config)
    assert len(theirs) == 8 or pack in (gptq, awq)
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(floats(tensor), load_state(plain)[name])


def test_mlx_with_its_embedding_and_head(tmp_path):
    settings = {"bits": 4, "group_size": 32}
    packed, plain = packed_and_plain(tmp_path, mlx_4, matrices="", quantization=settings)
    assert same_model(converted(packed), converted(plain))


def test_autogptqs_own_settings_file_and_file_name(tmp_path):
    def with_bias(weight):
        parts, truth = gptq(weight)
        return parts | {"bias": torch.zeros(len(weight)).half()}, truth

    packed, plain = packed_and_plain(tmp_path, with_bias)
    (packed / "model.safetensors").rename(packed / "gptq_model-4bit-32g.safetensors")
    assert "no quantization_config" in refusal("convert", packed, "--dry-run")
    (packed / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert same_model(converted(packed), converted(plain))


@pytest.mark.parametrize(
    ("values", "files", "settings"),
    [
        ({}, {}, None),
        ({}, {"quant_config": {"w_bit": 4, "q_group_size": 32}}, AWQ),
        ({}, {"quant_config": {"desc_act": True}}, {"quant_method": "gptq", "desc_act": True}),
        (
            {},
            {"hf_quant_config": {"producer": {}, "quantization": {"quant_algo": "FP8"}}},
            {"quant_method": "modelopt", "quant_algo": "FP8"},
        ),
        (
            {"quantization_config": GPTQ},
            {"quantize_config": {"bits": 8, "checkpoint_format": "gptq_v2"}},
            GPTQ | {"checkpoint_format": "gptq_v2"},
        ),
        ({"quantization_config": FP8}, {"quantize_config": GPTQ}, FP8),
        ({"compression_config": {"quantization_status": "compressed"}}, {}, COMPRESSED),
        (
            {"quantization": {"bits": 4}, "quantization_config": FP8},
            {},
            {"quant_method": "mlx", "bits": 4},
        ),
    ],
)
def test_every_spelling_is_gathered(tmp_path, values, files, settings):
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    expected = {"other": 1} | ({"quantization_config": settings} if settings else {})
    assert with_quantization(values | {"other": 1}, tmp_path) == expected


# Refusals


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "exl2"}, "exl2"),
        (AWQ | {"version": "gemv_fast"}, "awq gemv_fast"),
        (AWQ | {"backend": "llm-awq"}, "awq llm-awq"),
        (AWQ | {"bits": 3}, "awq 3-bit"),
        (GPTQ | {"bits": 5}, "gptq 5-bit"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq marlin"),
        (GPTQ | {"is_marlin_format": True}, "gptq marlin"),
        (GPTQ | {"format": "gptq_p"}, "gptq_p"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "auto-round mx_fp"),
        (COMPRESSED | {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED | {"config_groups": {"a": {"format": "lut-b"}}}, "lut-b"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_forms_are_refused_by_name(refused, settings, name):
    line = refused({"weight": matrix()}, settings)
    assert name in line
    assert "16-bit model" in line


@pytest.mark.parametrize(
    ("parts", "settings", "cause"),
    [
        ({"scales": matrix()[0]}, AWQ, "awq and has a scales"),  # of GPT-J's activation
        ({"weight": matrix(), "weight_scale_inv": matrix(1, 1)}, FP8, "has a weight_scale_inv"),
        ({"weight": matrix().to(torch.int8)}, None, "does not name and has a weight of I8"),
        (
            {"weight": matrix().to(torch.uint8), "weight_scale": matrix()},
            {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
            "ModelOpt and is in the form W4A8_AWQ",
        ),
    ],
)
def test_tensors_that_no_format_reads_are_named(refused, parts, settings, cause):
    assert cause in refused(parts, settings)


ODD = [
    None,
    0,
    -1,
    1,
    3,
    10**30,
    1e400,
    True,
    "x",
    "0x0",
    [],
    [0, 0],
    [1e400, 1],
    [[]],
    {},
    {"": 1},
]


def damaged(value, rng):
    """With one setting, at any depth, replaced."""
    if not isinstance(value, dict) or not value or rng.random() < 0.05:
        return rng.choice(ODD)
    key = rng.choice(sorted(value))
    return value | {key: damaged(value[key], rng)}


def test_any_shapes_and_settings_give_rows_or_an_error(opened):
    rng = random.Random(0)
    modules = [
        *(saved(name)[:2] for name in SAVED),
        compressed("pack-quantized", BLOCK | SKEWED | {"num_bits": 3}, matrix())[:2],
        compressed("nvfp4-pack-quantized", "NVFP4A16", matrix())[:2],
        (fp8(E4M3, (8, 32), "weight_scale")(matrix())[0], FP8 | {"weight_block_size": [8, 32]}),
        (mlx_4(matrix())[0], {"bits": 4, "group_size": 32, "mode": "affine"}),
        (bitsandbytes_4(matrix(), compress_statistics=True)[0], {}),
    ]
    for parts, settings in modules * 12:
        name = rng.choice(sorted(parts))
        part = parts[name].contiguous().reshape(parts[name].shape or 1)
        changed = [part[:1], part[..., :1], part[:0], part[1:], part.flatten(), part[None]]
        changed += [part.transpose(0, -1), part.view(torch.uint8), part.float().int(), part.float()]
        if rng.random() < 0.5:
            arguments = opened(parts | {name: rng.choice(changed)}, settings)
        else:
            arguments = opened(parts, damaged(settings, rng))
        try:
            weight = decoded(*arguments, "source")["m.weight"]
        except Error:
            continue
        assert not weight.nbytes or by_sevens(weight).shape == (weight.rows, weight.width)
