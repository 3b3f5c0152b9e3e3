"""`verify` on layers that keep a state, or that read more than the residual stream."""

import pytest

from ggufsmith.container import Tensor, read_gguf
from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import streaming, verify
from ggufsmith.quant.codec import floats
from support import adapters
from support.fusing import fused_file
from support.running import altered_file
from support.tiny import tiny


@pytest.mark.parametrize(
    ("name", "tensor", "layers"),
    [
        ("qwen35", "blk.2.ssm_a", ["blk.2"]),
        ("qwen35", "blk.0.ssm_conv1d.weight", ["blk.0"]),
        ("qwen35", "blk.0.ssm_out.weight", ["blk.0"]),
        ("gemma4", "blk.1.attn_k.weight", ["blk.1", "blk.3"]),  # which shares its keys
        ("gemma4", "per_layer_token_embd.weight", ["blk.0", "blk.1", "blk.2", "blk.3"]),
        ("gemma4moe", "blk.1.ffn_down_exps.scale", ["blk.1"]),
    ],
)
def test_a_wrong_tensor_is_named_with_the_layers_that_read_it(name, tensor, layers, tmp_path):
    model = tiny(name)
    right = read_gguf(model.gguf()).tensors[tensor]
    wrong = Tensor.of(tensor, floats(right)[:, ::-1].reshape(right.shape))
    path = altered_file(tmp_path / "a.gguf", model.gguf(), tensors={tensor: wrong})
    failures = verify(path, model.folder, context=24).failures
    assert [check.name for check in failures] == ["tensors", *layers, "logits"]
    assert failures[0].detail.startswith(f"{tensor} is off by")


def test_a_layer_that_shares_rounded_keys_is_allowed_their_noise(tmp_path):
    model = tiny("gemma4")
    pinned = {"blk.0.attn_k": "Q4_0"}
    (path,) = convert(model.folder, tmp_path / "a.gguf", type="F32", tensor_types=pinned)
    report = verify(path, model.folder, context=24)
    limits = {check.name: check.limit for check in report.checks}
    assert report.passed
    assert limits["blk.0"] == limits["blk.2"] > limits["blk.1"] == limits["blk.3"]


def test_a_fused_file_is_proved(tmp_path):
    model = tiny("qwen35moe")
    assert verify(fused_file(tmp_path / "a.gguf", model.gguf()), model.folder, context=16).proved


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4"])
def test_peft_applies_an_adapter_and_the_base_is_told_from_it(name, tmp_path):
    adapters.trained(tiny(name), tmp_path / "adapter")
    (path,) = convert(tmp_path / "adapter", tmp_path / "a.gguf")
    report = verify(path, tmp_path / "adapter", context=16)
    assert report.proved and "PEFT" in report.reference, report.failures
    assert "base model" in verify(tiny(name).gguf(), tmp_path / "adapter", context=16).conclusion


def test_the_reference_reads_only_the_rows_of_a_table_that_it_looks_up(monkeypatch):
    def as_torch(tensor):
        assert tensor.rows <= 16 or "embed_tokens" not in tensor.name
        return read(tensor)

    read, model = streaming.as_torch, tiny("gemma4")
    monkeypatch.setattr(streaming, "as_torch", as_torch)
    assert verify(model.gguf(), model.folder, context=16).passed
