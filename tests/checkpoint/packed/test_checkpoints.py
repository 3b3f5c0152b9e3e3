"""Whole checkpoints that are quantized already, and the files that hold their settings."""

import json
import re

import numpy as np
import pytest
import torch

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.packed import with_quantization
from ggufsmith.checkpoint.safetensors import read_safetensors
from ggufsmith.evaluate.verify.unpacking import library_matrices
from ggufsmith.quant.codec import floats
from support.command import refusal
from support.edits import converted, load_state, same_model, with_state
from support.packing import (
    AWQ,
    COMPRESSED,
    E4M3,
    FP8,
    GPTQ,
    awq,
    bitsandbytes_4,
    bitsandbytes_8,
    fp8,
    gptq,
    mlx_4,
)
from support.tiny import tiny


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
