"""One packed module of each format, against the library that made it."""

import pytest
import torch

from support.packing import (
    E4M3,
    FP8,
    GPTQ,
    SAVED,
    bitsandbytes_4,
    bitsandbytes_8,
    fp8,
    gptq,
    matrix,
    mlx,
    saved,
)


@pytest.mark.parametrize("name", SAVED)
def test_what_other_libraries_wrote(decodes, name):
    decodes(*saved(name))


# FP8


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
@pytest.mark.parametrize("scale_type", ["uint8", "float8_e8m0fnu"])
@pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="E8M0 came with torch 2.7")
def test_every_fp8_code_and_scale(decodes, name, scale_type):
    scale_type = getattr(torch, scale_type)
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


# bitsandbytes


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


def test_groups_that_either_of_two_settings_would_fit(refused):
    parts, _ = gptq(matrix(32, 64))
    assert "both 32 and 48" in refused(parts, GPTQ | {"dynamic": {"x": {"group_size": 48}}})


def test_the_three_bit_zeros_of_an_old_gptqmodel(refused):
    parts, settings, _ = saved("gptqmodel-3-bit-gptq")
    parts["qzeros"].zero_()
    assert "old GPTQModel" in refused(parts, settings | {"sym": True})
