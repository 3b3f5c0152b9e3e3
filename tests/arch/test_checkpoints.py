"""What conversion accepts, says and refuses."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.checkpoint.view import as_weights
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.types import F16, F32
from ggufsmith.convert import convert
from ggufsmith.errors import Error
from ggufsmith.quant.codec import floats
from support import peers
from support.command import attempt, refusal
from support.running import altered_file
from support.tiny import LLAMA3, NAMES, YARN, tiny

MIXED = ["sliding_attention", "full_attention"]


def one_block(attention=(), ffn=()):
    block = {"attention": {"n_heads_in_group": 2, **dict(attention)}}
    return {
        "num_hidden_layers": 1,
        "block_configs": [block | {"ffn": {"ffn_mult": 1, **dict(ffn)}}],
    }


def resaved(name, folder, change):
    path = tiny(name).copy(folder) / "model.safetensors"
    save_file(change(load_file(path)), path)
    return folder


def halved(tensors):
    return {name: values.astype(np.float16) for name, values in tensors.items()}


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast"),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 0}}, "attention_factor"),
        ("gemma3", {"rope_scaling": YARN | {"rope_type": "yarn"}}, "rope_scaling"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "call it rope_type"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot choose 5 of 4 experts"),
        ("llama", {"rope_scaling": YARN, "rope_theta": 1}, "unusable hyperparameters"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": YARN}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 3}, "3 KV heads"),
        ("llama", {"architectures": ["MptForCausalLM"], "model_type": "mpt"}, "MptForCausalLM"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gptj", {"activation_function": "silu"}, "activation_function"),
        ("gptj", {"rotary_dim": 64}, "rotate 64 of 32"),
        ("opt", {"activation_function": "silu"}, "activation_function"),
        ("gemma2", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma2", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["full_attention", *["sliding_attention"] * 2]}, "layer_types"),
        ("gemma2", {"rope_scaling": LLAMA3}, "llama3"),
        ("llama", {"rope_scaling": LLAMA3, "rope_theta": 1e-300}, "frequency infinite"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("deci", {"num_key_value_heads_per_layer": [4, 2]}, "num_key_value_heads_per_layer"),
        ("deci", {"num_key_value_heads_per_layer": [4, "2", 1]}, "num_key_value_heads_per_layer"),
        ("nemotron", one_block({"window_length": 16}), "window_length"),
        ("nemotron", one_block({"num_sink_tokens": 4}), "num_sink_tokens"),
        ("nemotron", one_block({"n_heads_in_group": 3}), "groups of 3"),
        ("nemotron", one_block(ffn={"replace_with_linear": True}), "replace_with_linear"),
        ("mistral", {"layer_types": MIXED, "sliding_window": 8}, "layer_types"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"rope_scaling": LLAMA3}, "llama3"),
        ("qwen3", {"layer_types": MIXED, "sliding_window": 8}, "layer_types"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, settings, named, tmp_path):
    folder = tiny(name).copy(tmp_path / "model", **settings)
    assert named in refusal("convert", folder, "-o", tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_weights_that_expect_rotated_inputs_are_refused(tmp_path):
    (tiny().copy(tmp_path / "model") / "hadamard_packing.json").write_text("{}")
    assert "hadamard_packing.json" in refusal("convert", tmp_path / "model", "--dry-run")
    file = altered_file(tmp_path / "m.gguf", tiny().gguf(), {"prism.hadamard.version": 1})
    assert "prism.hadamard.version" in refusal("run", file, "Hello")


def test_a_gemma2_file_with_a_second_rope_base_is_refused(tmp_path):
    keys = {"gemma2.rope.freq_base_swa": 77.0}
    file = altered_file(tmp_path / "m.gguf", tiny("gemma2").gguf(), keys)
    assert "freq_base_swa" in refusal("run", file, "Hello")


def test_a_name_that_llama_cpp_takes_for_phi_3s_still_loads_there():
    path = tiny().gguf(name="Tuned-on-Phi-3")
    assert read_gguf(path).metadata["general.name"] == "Tuned-on-Phi 3"
    assert peers.stock_logits(path, [1, 5]).shape == (2, 512)


def test_dynamic_scaling_is_not_left_out_in_silence(tmp_path):
    folder = tiny().copy(tmp_path / "model", rope_scaling={"type": "dynamic", "factor": 2})
    said = attempt("convert", folder, "--dry-run").err
    assert said.count("leaves out dynamic rope scaling, which changes nothing within 256") == 1


@pytest.mark.parametrize("name", NAMES)
def test_any_value_of_any_setting_is_taken_or_refused(name):
    config = tiny(name).config
    for setting in config:
        for value in (None, 0, -1, 3, 1 << 40, 0.5, float("nan"), True, "x", [], [1], {"type": 1}):
            try:
                architecture = arch.from_config(Config("config", config | {setting: value}))
            except Error:
                continue
            assert list(architecture.table())


def test_arithmetic_that_fails_in_a_familys_parts_is_a_refusal():
    config = tiny("gemma2").config | {"num_hidden_layers": 46, "num_attention_heads": 128}
    with pytest.raises(Error, match="unusable hyperparameters"):
        arch.from_config(Config("config", config))


@pytest.mark.parametrize("name", ["gpt2", "gptj"])
def test_mask_buffers_are_dropped(name, tmp_path):
    buffers = {
        "transformer.h.0.attn.bias": np.ones((1, 1, 8, 8), np.uint8),
        "transformer.h.0.attn.masked_bias": np.array(-1e9, np.float32),
    }
    folder = resaved(name, tmp_path, lambda tensors: tensors | buffers)
    tensors = as_weights(open_checkpoint(folder)).tensors
    assert list(tensors) == list(read_gguf(tiny(name).gguf()).tensors)


@pytest.mark.parametrize(
    ("name", "widened"),
    [("opt", set()), ("gptj", set()), ("gpt2", set()), ("gemma2", {"attn_q"})],
)
def test_without_a_type_nothing_is_lost_and_little_is_widened(name, widened, tmp_path):
    folder = resaved(name, tmp_path / "model", halved)
    (kept,), (full,) = convert(folder, tmp_path / "a"), convert(folder, tmp_path / "b", type="F32")
    kept, full = read_gguf(kept).tensors, read_gguf(full).tensors
    assert all(np.array_equal(floats(kept[name]), floats(full[name])) for name in full)
    matrices = [t for t in kept.values() if t.rows > 1 and t.name.startswith("blk.")]
    assert all(t.type == (F32 if t.name.split(".")[2] in widened else F16) for t in matrices)


def test_an_opt_weight_too_large_for_the_gain_is_refused(tmp_path):
    def enlarged(tensors):
        tensors["model.decoder.layers.1.fc1.weight"][3, 3] = 2000
        return halved(tensors)

    folder = resaved("opt", tmp_path / "model", enlarged)
    with pytest.raises(Error, match=r"layers\.1\.fc1\.weight times 64.*--layout native"):
        convert(folder, tmp_path / "out.gguf")
    assert convert(folder, tmp_path / "out.gguf", layout="native")


@pytest.mark.parametrize(
    ("name", "settings", "notice"),
    [
        ("opt-350m", {}, "not in llama.cpp: none of its decoders has norms after"),
        ("opt", {}, "gelu(64x)/64"),
        ("mistral", {"sliding_window": 8}, "the window's 8 tokens"),
    ],
)
def test_conversion_tells_of_llama_cpps_limits(name, settings, notice, tmp_path):
    folder = tiny(name, **settings).folder
    assert notice in attempt("convert", folder, "-o", tmp_path / "a.gguf").err
    native = attempt("convert", folder, "-o", tmp_path / "b.gguf", "--layout", "native")
    assert (native.status, notice in native.err) == (0, False)


def test_an_unknown_layout_is_refused():
    assert "stock or native" in refusal("convert", tiny().folder, "--layout", "fast")
