"""The schemes of compressed-tensors, against that library."""

import compressed_tensors
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize

from ggufsmith.quantities import release_of
from support import peers
from support.edits import converted, load_state, same_model, with_state
from support.packing import (
    BLOCK,
    CHANNEL,
    COMPRESSED,
    GROUP,
    SKEWED,
    TENSOR,
    calibrated,
    compressed,
    matrix,
    scheme_of,
)
from support.releases import since
from support.tiny import tiny

IS_CURRENT = release_of(compressed_tensors.__version__) >= (0, 19)


def without(parts, name):
    return {part: value for part, value in parts.items() if part != name}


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
        pytest.param(
            *("mxfp4-pack-quantized", "MXFP4A16", ()),
            marks=since("compressed-tensors", "0.19", "cannot decompress MXFP4"),
        ),
        ("mxfp8-quantized", "MXFP8", ()),
    ],
)
def test_compressed_tensors(decodes, form, weights, shape):
    scheme = scheme_of(weights).weights
    if not IS_CURRENT and (scheme.block_structure or 32 % scheme.num_bits):
        peers.missing("an old compressed-tensors misreads ragged blocks, and pads its words")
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
@since("compressed-tensors", "0.19", "misreads ragged blocks")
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
