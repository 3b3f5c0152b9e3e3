"""Files as llama.cpp's converter may store them: fused, scaled, and in its newest types."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.container import Tensor, read_gguf, write_gguf
from ggufsmith.container.types import F8_E4M3, NVFP4, Q1_0, Q2_0, type_with_id
from ggufsmith.errors import Error
from ggufsmith.quant.codec import floats
from support import peers
from support.command import succeed
from support.fusing import fused_qkv, scaled, vector
from support.measures import mean_kl
from support.running import MOST_KL, altered, altered_file, file_logits, graph_logits
from support.tiny import IDS, PROSE, tiny


def assert_same_tensors(found, wanted):
    assert found.tensors.keys() == wanted.tensors.keys()
    for name, tensor in wanted.tensors.items():
        assert (found.tensors[name].name, found.tensors[name].shape) == (name, tensor.shape)
        np.testing.assert_allclose(floats(found.tensors[name]), floats(tensor), rtol=1e-6)


def test_a_fused_file_runs_as_in_llama_cpp(tmp_path):
    write_gguf(path := tmp_path / "fused.gguf", fused_qkv(read_gguf(tiny("qwen2").gguf())))
    assert {"blk.0.attn_qkv.weight", "blk.0.attn_qkv.bias"} < read_gguf(path).tensors.keys()
    assert mean_kl(peers.stock_logits(path, IDS), file_logits(path, IDS, "cpu")) <= MOST_KL


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma2", "gpt2", "nemotron"])
def test_fused_and_scaled_tensors_are_the_same_model(name):
    plain, truth = read_gguf(tiny(name).gguf()), tiny(name).logits()
    for weights in (scaled(plain), scaled(fused_qkv(plain)), scaled(fused_qkv(plain, ["weight"]))):
        for backend in ("numpy", "cpu"):
            assert mean_kl(truth, graph_logits(arch.trace(weights), IDS, backend)) <= MOST_KL
        assert_same_tensors(arch.unfused(weights), plain)


BIAS = np.random.default_rng(0).normal(size=512)


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("qwen2", vector("output.bias", BIAS)),
        ("gemma2", vector("blk.1.attn_v.bias", BIAS[:64])),
        ("qwen2", vector("blk.0.attn_v.scale", [3]) | vector("blk.0.attn_v.input_scale", [5])),
    ],
)
def test_an_optional_tensor_does_what_it_does_in_llama_cpp(name, tensors, tmp_path):
    path = altered_file(tmp_path / "model.gguf", tiny(name).gguf(), tensors=tensors)
    ours = file_logits(path, IDS)
    assert mean_kl(peers.stock_logits(path, IDS), ours) <= MOST_KL
    assert mean_kl(tiny(name).logits(), ours) > 10 * MOST_KL


def test_gemma2s_pattern_may_be_a_flag_for_each_layer():
    keys = {"gemma2.attention.sliding_window_pattern": np.array([True, True, False])}
    graph = arch.trace(altered(read_gguf(tiny("gemma2").gguf()), keys))
    assert [op.window for op in graph.attentions] == [8, 8, None]


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "cause"),
    [
        ("qwen2", {}, vector("blk.0.attn_qkv.weight", np.ones((64, 64))), r"qkv.* not \[128, 64\]"),
        ("qwen2", {}, vector("blk.0.attn_q.weight", np.ones((64, 64))), "attn_k.weight is missing"),
        ("llama", {}, vector("blk.0.attn_q.bias", np.ones(64)), "only some of Q, K and V"),
        ("qwen2", {}, vector("blk.0.ffn_up.scale", [1, 2]), "ffn_up.scale is not one number"),
        ("qwen2", {}, vector("blk.0.ffn_up.scale", [np.nan]), "ffn_up.scale is not one number"),
        ("qwen2", {}, vector("output.scale", [2]), "output.scale is no part"),  # it is tied
        ("qwen2", {}, vector("token_embd.scale", [2]), "token_embd.scale is no part"),
        ("qwen3", {}, vector("cls.output.weight", np.ones((2, 64))), "reranker's"),
        ("qwen2", {"qwen2.expert_count": 8}, {}, "expert_count"),
        ("gemma2", {"gemma2.rope.dimension_count_swa": 16}, {}, "dimension_count_swa"),
        ("gemma2", {"gemma2.attention.sliding_window_pattern": np.arange(3)}, {}, "irregular"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(name, keys, tensors, cause):
    weights = altered(fused_qkv(read_gguf(tiny(name).gguf())), keys, tensors)
    with pytest.raises(Error, match=cause):
        arch.trace(weights)
    assert arch.unfused(weights).metadata == weights.metadata


def test_the_blocks_that_ggml_keeps_activations_in_are_refused():
    weights, name = read_gguf(tiny().gguf()), "output.weight"
    with pytest.raises(Error, match="stored as Q8_1"):
        arch.trace(
            altered(weights, (), {name: replace(weights.tensors[name], type=type_with_id(9))})
        )


def in_newest_types():
    """A fused model with random blocks of each type, and the same values in F32."""
    weights = fused_qkv(read_gguf(tiny("qwen3", hidden_size=128, intermediate_size=128).gguf()))
    types = {"embd": Q1_0, "qkv": NVFP4, "output": Q2_0, "gate": Q1_0, "up": F8_E4M3}
    random, blocks, plain = np.random.default_rng(0), {}, {}
    for name, tensor in weights.tensors.items():
        stem = name.removesuffix(".weight")
        if not (type := types.get(stem.replace(".", "_").rpartition("_")[2])):
            continue
        count = tensor.bytes_as(type) // type.block_bytes
        stored = random.integers(0, 256, (count, type.block_bytes), np.uint8)
        if type in (Q1_0, Q2_0):
            stored[:, :2] = random.uniform(0.05, 0.1, (count, 1)).astype(np.float16).view(np.uint8)
        else:
            stored[:, :4] &= 0xFE  # no NaN
        rows = stored.reshape(tensor.rows, -1)
        blocks[name] = Tensor(name, tensor.shape, type, lambda a, b, rows=rows: rows[a:b])
        factor = 1 if type in (Q1_0, Q2_0) else 0.1 / floats(blocks[name]).std()
        plain |= vector(name, factor * floats(blocks[name]))
        blocks |= {} if factor == 1 else vector(f"{stem}.scale", [factor])
    return altered(weights, tensors=blocks), altered(weights, tensors=plain)


def test_every_command_takes_a_fused_file_of_the_newest_types(tmp_path):
    weights, plain = in_newest_types()
    path, wide, matrix = (tmp_path / f"{name}.gguf" for name in ("model", "wide", "imatrix"))
    write_gguf(path, weights)
    truth = graph_logits(arch.trace(plain), IDS)
    assert mean_kl(truth, file_logits(path, IDS)) <= 1e-9
    assert mean_kl(truth, file_logits(path, IDS, "cpu")) <= 2e-3  # its activations are in 8 bits

    report = json.loads(succeed("inspect", path, "--json"))
    assert report["runtimes"]["ggufsmith"]["runs"]
    assert report["bytes_by_type"].keys() == {"F32", "Q1_0", "Q2_0", "NVFP4", "F8_E4M3"}
    succeed("quantize", path, "-t", "F32", "-o", wide)
    assert {t.type.name for t in read_gguf(wide).tensors.values()} == {"F32"}
    assert mean_kl(truth, file_logits(wide, IDS)) <= 1e-9

    text = "--text", PROSE, "--context", 32, "--chunks", 2
    scores = [json.loads(succeed("perplexity", x, *text, "--json")) for x in (path, wide)]
    assert scores[0]["perplexity"] == pytest.approx(scores[1]["perplexity"], rel=0.02)
    succeed("calibrate", path, *text, "-o", matrix)
    for way in (["--imatrix", matrix], ["--calibrate", PROSE, "--calibration-tokens", 256]):
        succeed("quantize", path, "-t", "Q8_0", "-o", wide, "--allow-requantize", "--force", *way)
        assert mean_kl(truth, file_logits(wide, IDS)) <= 2e-3
