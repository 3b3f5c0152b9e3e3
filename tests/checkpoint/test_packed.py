"""Checkpoints that are quantized already, against the libraries that made them."""

import json

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch

from ggufsmith.container.weights import Tensor
from support.command import refusal
from support.edits import converted, load_state, same_model, with_state
from support.tiny import tiny

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.fixture(autouse=True)
def _ragged_blocks(monkeypatch):
    """Blocks of rows that end inside the packed words and the scales' blocks."""
    monkeypatch.setattr(
        Tensor, "row_blocks", lambda self, *_, whole=Tensor.row_blocks, **__: whole(self, 1300)
    )


def packed_and_plain(tmp_path, pack, settings):
    """`pack` gives a matrix's stored parts, and the values that they stand for."""
    packed, plain = {}, load_state(tiny().folder)
    for name, weight in list(plain.items()):
        if name.endswith("proj.weight"):
            parts, plain[name] = pack(weight)
            packed |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            packed[name] = weight
    return (
        with_state(tiny(), tmp_path / "packed", packed, quantization_config=settings),
        with_state(tiny(), tmp_path / "plain", plain),
    )


def decodes_exactly(tmp_path, caplog, pack, settings):
    packed, plain = packed_and_plain(tmp_path, pack, settings)
    assert same_model(converted(packed), converted(plain), tolerance=2e-7)
    assert same_model(converted(packed), tiny().gguf(), tolerance=0.5)
    return "stays lost" in caplog.text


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
    ("pack", "settings"),
    [
        (fp8(torch.float8_e4m3fn, (24, 40), "weight_scale_inv"), {"weight_block_size": [24, 40]}),
        (fp8(torch.float8_e4m3fn, (0, 0), "weight_scale"), {}),
        (
            fp8(torch.float8_e5m2, (1, 0), "weight_scale"),
            {"quant_method": "compressed-tensors", "format": "float-quantized"},
        ),
    ],
    ids=["blocks", "one scale", "rows"],
)
def test_fp8(tmp_path, caplog, pack, settings):
    assert decodes_exactly(tmp_path, caplog, pack, {"quant_method": "fp8"} | settings)


def test_fp8_is_never_cast_without_its_scales(tmp_path):
    packed, _ = packed_and_plain(
        tmp_path, lambda w: ({"weight": w.to(torch.float8_e4m3fn)}, w), None
    )
    assert "FP8 and lacks its weight_scale" in refusal("convert", packed, "--dry-run")


@pytest.mark.parametrize(
    "options",
    [
        {"quant_type": "nf4"},
        {"quant_type": "nf4", "compress_statistics": True, "quant_storage": torch.bfloat16},
        {"quant_type": "fp4", "blocksize": 128},
    ],
    ids=["nf4", "nested", "fp4"],
)
def test_bitsandbytes_4_bit(tmp_path, caplog, options):
    def pack(weight):
        # Flat, since its CPU kernel misreads a matrix whose blocks run across rows.
        codes, state = bnb.quantize_4bit(weight.reshape(1, -1), **options)
        values, state.shape = bnb.dequantize_4bit(codes, state), weight.shape
        parts = {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
        return parts | {"weight": codes}, values.reshape(weight.shape)

    assert decodes_exactly(tmp_path, caplog, pack, {"quant_method": "bitsandbytes"})


def test_bitsandbytes_8_bit(tmp_path, caplog):
    def pack(weight):
        codes, largest, _ = bnb.int8_vectorwise_quant(weight.half())
        parts = {
            "weight": codes,
            "SCB": largest,
            "weight_format": torch.tensor(0, dtype=torch.uint8),
        }
        return parts, bnb.int8_vectorwise_dequant(codes, largest)

    assert decodes_exactly(tmp_path, caplog, pack, {"load_in_8bit": True})


def gptq(bits, shuffled, zero_offset):
    """AutoGPTQ's layout: inputs are packed down the columns, and zeros along the rows."""

    def words(fields):
        shifted = fields.reshape(len(fields), -1, 32 // bits) << torch.arange(0, 32, bits)
        return torch.from_numpy(shifted.sum(-1).numpy().astype(np.uint32).view(np.int32))

    def pack(weight):
        outputs, inputs = weight.shape
        generator = torch.Generator().manual_seed(0)
        groups = (
            torch.randperm(inputs, generator=generator) if shuffled else torch.arange(inputs)
        ) // 32
        members = torch.stack([weight[:, groups == group] for group in range(inputs // 32)])
        scales = ((members.amax(2) - members.amin(2)) / (2**bits - 1)).half()
        zeros = (-members.amin(2) / scales).round().long().clamp(1, 2**bits - 1)
        scale, zero = scales[groups].T.float(), zeros[groups].T
        levels = ((weight / scale).round().long() + zero).clamp(0, 2**bits - 1)
        parts = {"qweight": words(levels).T, "qzeros": words(zeros - zero_offset), "scales": scales}
        parts |= {"bias": torch.zeros(outputs).half()} | (
            {"g_idx": groups.int()} if shuffled else {}
        )
        return parts, (levels - zero) * scale

    return pack


@pytest.mark.parametrize(
    ("bits", "shuffled", "form"),
    [(4, True, "gptq"), (4, False, "gptq"), (8, True, "gptq_v2"), (2, True, "gptq")],
)
def test_gptq(tmp_path, caplog, bits, shuffled, form):
    settings = GPTQ | {"bits": bits, "checkpoint_format": form}
    assert decodes_exactly(tmp_path, caplog, gptq(bits, shuffled, int(form == "gptq")), settings)


def test_autogptqs_own_settings_file_and_file_name(tmp_path):
    packed, plain = packed_and_plain(tmp_path, gptq(4, True, 1), None)
    (packed / "model.safetensors").rename(packed / "gptq_model-4bit-32g.safetensors")
    assert "no quantization_config" in refusal("convert", packed, "--dry-run")
    (packed / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert same_model(converted(packed), converted(plain))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "exl2"}, "exl2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq marlin"),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, settings, name):
    line = refusal(
        "convert", tiny().copy(tmp_path / "a", quantization_config=settings), "--dry-run"
    )
    assert name in line
    assert "16-bit model" in line
