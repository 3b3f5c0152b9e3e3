"""Our files beside those that stock llama-quantize makes from the same input."""

import re
import subprocess

import numpy as np
import pytest

from ggufsmith.container.reader import read_gguf
from ggufsmith.container.types import CODEBOOK_TYPES, F16, F32, NATIVE_TYPES, Q4_K, type_with_id
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.convert import quantize
from ggufsmith.errors import Error
from ggufsmith.quant import fingerprint
from ggufsmith.quant.codec import floats
from ggufsmith.quant.mixes import MIXES, choose_types, mix_named
from support import peers
from support.measures import mean_kl
from support.running import altered_file
from support.skeleton import imatrix_file, random_importance, skeleton
from support.tiny import IDS, tiny

LARGE = {
    "Q2_K_L": "Q2_K",
    "Q3_K_XL": "Q3_K_L",
    "Q4_K_L": "Q4_K_M",
    "Q5_K_L": "Q5_K_M",
    "Q6_K_L": "Q6_K",
}
STOCK = [mix for mix in MIXES if mix.name not in LARGE]
WITH_CODEBOOKS = [mix.name for mix in MIXES if mix.base in CODEBOOK_TYPES]
EVERY = [
    mix.name
    for mix in STOCK
    if not (mix.needs_importance or mix.experts or mix.name in WITH_CODEBOOKS)
]
WITH_RULES = ["Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M"]
MODELS = {
    "grouped queries": (EVERY, {"layers": 22}),
    "plain attention, tied": (WITH_RULES, {"layers": 17, "kv_heads": 8, "tied": True}),
    "70B": (WITH_RULES, {"layers": 80, "kv_heads": 1}),
    "65B": (["Q3_K_S", "Q4_K_M"], {"layers": 80, "kv_heads": 8}),
    "fused qkv": (WITH_RULES, {"architecture": "gpt2", "layers": 12, "kv_heads": 8, "tied": True}),
    "layers without attention": (
        ["Q2_K", "Q4_K_S", "Q4_K_M", "Q5_K_M"],
        {"architecture": "deci", "layers": 80, "kv_heads": [4, 0, 1, 2] * 20},
    ),
    "rows of 288": (EVERY, {"layers": 9, "width": 288}),
    "rows of 104": (["Q4_K_M", "IQ4_XS"], {"ffn": 104}),
    "eight experts": (EVERY, {"layers": 9, "experts": 8}),
    "four experts": (["Q3_K_M", "Q4_K_M"], {"layers": 9, "experts": 4}),
}


def both(folder, source, name, imatrix=None):
    theirs = folder / f"theirs-{name}.gguf"
    options = ["--imatrix", imatrix] if imatrix else []
    peers.run(peers.stock_tool("llama-quantize"), *options, source, theirs, name, 1)
    (ours,) = quantize(source, folder, type=name, imatrix=imatrix)
    return ours, theirs


def summary(path):
    weights = read_gguf(path)
    types = {name: tensor.type.name for name, tensor in weights.tensors.items()}
    return types, weights.metadata["general.file_type"]


@pytest.mark.parametrize("model", MODELS)
def test_types_and_size_are_llama_quantizes(model, tmp_path):
    names, shape = MODELS[model]
    skeleton(tmp_path / "model.gguf", **shape)
    for name in names:
        ours, theirs = both(tmp_path, tmp_path / "model.gguf", name)
        assert summary(ours) == summary(theirs), name
        unmarked = dict.fromkeys([fingerprint.KEY, fingerprint.VERSION_KEY])
        bare = altered_file(tmp_path / "bare.gguf", ours, unmarked)
        assert bare.stat().st_size == theirs.stat().st_size, name


@pytest.mark.parametrize("model", MODELS)
def test_the_mixes_that_are_slow_to_make_are_planned_as_by_llama_quantize(model, tmp_path):
    shape, source = MODELS[model][1], tmp_path / "model.gguf"
    weights = skeleton(source, **shape)
    imatrix = imatrix_file(tmp_path / "imatrix.gguf", random_importance(weights))
    for name in WITH_CODEBOOKS + ["MXFP4_MOE"] * ("experts" in shape):
        options = "--dry-run", "--imatrix", imatrix, source, name
        command = peers.stock_tool("llama-quantize"), *options
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        theirs = dict(re.findall(r"\] (\S+) +- \[.*-> .*\((\w+)\)", said))
        ours = choose_types(weights, mix_named(name), has_importance=True)
        changed = {n: c.type.name for n, c in ours.items() if c.type != weights.tensors[n].type}
        assert changed == {n: type.upper() for n, type in theirs.items()}, name


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("tied", [False, True])
def test_a_large_mix_is_what_publishers_make(name, tied, tmp_path):
    skeleton(source := tmp_path / "model.gguf", layers=2, tied=tied)
    options = "--output-tensor-type", "q8_0", "--token-embedding-type", "q8_0"
    theirs = tmp_path / "theirs.gguf"
    peers.run(peers.stock_tool("llama-quantize"), *options, source, theirs, LARGE[name], 1)
    (ours,) = quantize(source, tmp_path, type=name)
    assert ours.name == f"model-{name}.gguf"
    assert summary(ours) == summary(theirs)


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe", "gemma4", "gemma4moe"])
def test_new_kinds_of_layer_get_llama_quantizes_types_and_run_there(family, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "linear_num_value_heads": 16}
    source = tiny(family, **sizes, shared_expert_intermediate_size=256).gguf()
    for name in ("Q3_K_M", "Q4_K_M", "IQ4_XS"):
        ours, theirs = both(tmp_path, source, name)
        assert summary(ours) == summary(theirs), name
    wanted = peers.stock_logits(source, IDS)
    our_kl, their_kl = (mean_kl(wanted, peers.stock_logits(x, IDS)) for x in (ours, theirs))
    assert our_kl < 1.5 * their_kl


def test_mxfp4_is_for_experts(tmp_path):
    skeleton(source := tmp_path / "model.gguf", experts=4)
    ours, theirs = map(summary, both(tmp_path, source, "MXFP4_MOE"))
    assert ours == theirs
    with pytest.raises(Error, match="this model has none"):
        quantize(tiny().gguf(), tmp_path, type="MXFP4")


def test_layers_without_a_feed_forward_and_a_second_embedding(tmp_path):
    weights = skeleton(tmp_path / "model.gguf", "deci", layers=16, tied=True)
    changes = {f"blk.{i}.ffn_{part}.weight": None for i in (1, 6) for part in ("up", "down")}
    second = "per_layer_token_embd.weight"
    changes[second] = Tensor.of(second, floats(weights.tensors["token_embd.weight"]))
    source = altered_file(tmp_path / "gaps.gguf", tmp_path / "model.gguf", tensors=changes)
    ours, theirs = both(tmp_path, source, "Q4_K_M")
    assert summary(ours) == summary(theirs)


@pytest.mark.parametrize(
    "name", [mix.name for mix in STOCK if mix.base.quantized and not mix.experts]
)
def test_with_importance_types_are_the_same_and_the_error_is_less(name, tmp_path):
    weights = skeleton(tmp_path / "model.gguf", layers=1 if name in WITH_CODEBOOKS else 9)
    importance = random_importance(weights)
    imatrix = imatrix_file(tmp_path / "imatrix.gguf", importance)
    ours, theirs = both(tmp_path, tmp_path / "model.gguf", name, imatrix)
    assert summary(ours) == summary(theirs)

    def loss(path):
        tensors = read_gguf(path).tensors
        return sum(
            np.sum(columns * (floats(tensors[name]) - floats(weights.tensors[name])) ** 2)
            for name, columns in importance.items()
        )

    assert loss(ours) < loss(theirs)


def test_stock_llama_cpp_runs_every_type_as_the_values_that_we_decode(tmp_path):
    model = tiny("llama", hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=3)
    matrices = [name for name, t in read_gguf(model.gguf()).tensors.items() if t.rows > 1]
    quantized = [type.name for type in NATIVE_TYPES if type.quantized]
    types = dict(zip(matrices, quantized, strict=False))
    (mixed,) = quantize(model.gguf(), tmp_path / "mixed.gguf", tensor_types=types)
    assert set(summary(mixed)[0].values()) == {"F32", *quantized}
    (decoded,) = quantize(mixed, tmp_path / "decoded.gguf", type="F32")
    original, actual, expected = (
        peers.stock_logits(p, IDS) for p in (model.gguf(), mixed, decoded)
    )
    # What is left is llama.cpp's rounding of each matrix's inputs to eight bits.
    assert mean_kl(expected, actual) < 0.05 * mean_kl(original, actual)


def test_names_take_any_case_and_llama_cpps_short_forms():
    assert mix_named("q4_k") is mix_named(" Q4_k_m") is not mix_named("Q4_K_S")
    with pytest.raises(Error, match=r"no type 'Q7'.*Q4_K_M.*BF16"):
        mix_named("Q7")


def test_what_is_no_weight_matrix_is_not_quantized():
    integers = type_with_id(26)
    cases = {
        "blk.0.ssm_in.weight": ((4, 256), F16, Q4_K),
        "blk.0.attn_q.bias": ((256,), F16, F32),
        "blk.0.attn_q_norm.weight": ((4, 256), F16, F32),
        "position_embd.weight": ((4, 256), F16, F32),
        "blk.0.ssm_a": ((4, 256), F32, F32),
        "blk.0.ssm_conv1d.weight": ((4, 256), F16, F16),
        "blk.0.ffn_gate_inp_shexp.weight": ((1, 256), F32, F32),
        "blk.0.ffn_gate_tid2eid.weight": ((4, 256), integers, integers),
    }
    tensors = {name: Tensor(name, shape, type, None) for name, (shape, type, _) in cases.items()}
    choices = choose_types(Weights("model", {}, tensors), mix_named("Q4_K_M"))
    assert {name: c.type for name, c in choices.items()} == {n: c[2] for n, c in cases.items()}
