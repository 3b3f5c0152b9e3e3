"""Packed forms that are not read, and damaged ones."""

import random

import pytest
import torch

from ggufsmith.checkpoint.packed import decoded
from ggufsmith.errors import Error
from support.packing import (
    AWQ,
    BLOCK,
    COMPRESSED,
    E4M3,
    FP8,
    GPTQ,
    SAVED,
    SKEWED,
    bitsandbytes_4,
    by_sevens,
    compressed,
    fp8,
    matrix,
    mlx_4,
    saved,
)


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
