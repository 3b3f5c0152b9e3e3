"""The fixtures are sharp: with any one feature taken out, the logits no longer pass."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Tensor
from ggufsmith.graph import ops
from ggufsmith.quant.codec import floats
from support.measures import mean_kl
from support.running import MOST_KL, altered, graph_logits
from support.tiny import IDS, NAMES, fixture, tiny


@cache
def logits_of(model):
    return model.logits()


def fails(model, graph):
    return not mean_kl(logits_of(model), graph_logits(graph, IDS)) <= MOST_KL


# The fixture, the kind of op, and what to change in each op of that kind.
CHANGES = {
    "attention softcap": ("gemma2", ops.Attention, lambda op: {"softcap": None}),
    "logit softcap": ("gemma2", ops.Softcap, lambda op: {"cap": 1e4}),
    "window": ("gemma2", ops.Attention, lambda op: {"window": None}),
    "window one wider": ("gemma2", ops.Attention, lambda op: {"window": op.window and 9}),
    "window one narrower": ("gemma2", ops.Attention, lambda op: {"window": op.window and 7}),
    "window everywhere": ("gemma2", ops.Attention, lambda op: {"window": 8}),
    "window in odd layers": (
        "gemma2",
        ops.Attention,
        lambda op: {"window": None if op.window else 8},
    ),
    "embedding scale": ("gemma2", ops.Scale, lambda op: {"factor": 1.0}),
    "gated GELU": ("gemma2", ops.Activate, lambda op: {"function": "silu"}),
    "ReLU": ("opt-350m", ops.Activate, lambda op: {"function": "gelu"}),
    "ReLU's gain": ("opt", ops.Scale, lambda op: {"factor": 1.0}),
    "centring norm": ("gpt2", ops.Norm, lambda op: {"kind": "rms"}),
    "Gemma 3's window": ("gemma3", ops.Attention, lambda op: {"window": None}),
    "Gemma 3's logit cap": ("gemma3", ops.Softcap, lambda op: {"cap": 1e4}),
    "OLMo 3's window": ("olmo3", ops.Attention, lambda op: {"window": None}),
    "YaRN's length": ("olmo3", ops.Rope, lambda op: {"length": 1}),
    "LongRoPE's length": ("phi3", ops.Rope, lambda op: {"length": 1}),
    "LongRoPE's switch": ("phi3", ops.TextIs, lambda op: {"limit": len(IDS)}),
    "temperature": ("ministral3", ops.Temperature, lambda op: {"beta": 0}),
    "temperature's period": ("ministral3", ops.Temperature, lambda op: {"period": op.period + 1}),
    "sinks": ("gpt-oss", ops.Attention, lambda op: {"sinks": None}),
    "gpt-oss's window": ("gpt-oss", ops.Attention, lambda op: {"window": None}),
    "gpt-oss's activation": ("gpt-oss", ops.Experts, lambda op: {"function": "silu"}),
    "one expert fewer": ("granitemoe", ops.Experts, lambda op: {"chosen": op.chosen - 1}),
    "shares that add up": ("qwen3moe", ops.Experts, lambda op: {"normalized": False}),
    "gate before up": ("mixtral", ops.Experts, lambda op: {"gate": op.up, "up": op.gate}),
    "queries and gates head by head": ("qwen35", ops.Columns, lambda op: {"groups": 1}),
    "a gate of sigmoids": ("qwen35", ops.Activate, lambda op: {"function": "silu"}),
    "decay before strength": (
        "qwen35",
        ops.DeltaRule,
        lambda op: {"steps": op.strengths, "strengths": op.steps},
    ),
    "Qwen3.5's quarter rotation": (
        "qwen35",
        ops.Rope,
        lambda op: {"frequencies": np.resize(op.frequencies, 16)},
    ),
    "pairs that stand still": (
        "gemma4",
        ops.Rope,
        lambda op: {"frequencies": np.where(op.frequencies, op.frequencies, np.float32(0.1))},
    ),
    "Gemma 4's window": ("gemma4", ops.Attention, lambda op: {"window": None}),
    "Gemma 4's logit cap": ("gemma4", ops.Softcap, lambda op: {"cap": 1e4}),
    "unscaled scores": ("gemma4", ops.Attention, lambda op: {"scale": op.head_width**-0.5}),
    "a layer's own input": ("gemma4", ops.Columns, lambda op: {"start": 0}),
    "the norm on values": ("gemma4moe", ops.Norm, lambda op: {} if op.weight else {"epsilon": 1}),
    "experts with GELU": ("gemma4moe", ops.Experts, lambda op: {"function": "silu"}),
    "partial rotation": (
        "gptj",
        ops.Rope,
        lambda op: {"frequencies": np.resize(op.frequencies, 16)},
    ),
} | {
    f"{name} pairing": (name, ops.Rope, lambda op: {"interleaved": not op.interleaved})
    for name in NAMES
    if hasattr(arch.from_config(Config(name, fixture(name)["config"])), "rope")
}


@pytest.mark.parametrize("feature", CHANGES)
def test_a_changed_op_fails(feature):
    name, kind, change = CHANGES[feature]
    graph = arch.trace(read_gguf(tiny(name).gguf()))
    changed = [replace(op, **change(op)) if isinstance(op, kind) else op for op in graph.ops]
    assert not fails(tiny(name), graph)
    assert fails(tiny(name), replace(graph, ops=tuple(changed)))


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_counts(name):
    """A bias is set to 0, and so is a matrix; a norm's weight and a rope divisor are set to 1."""
    weights = read_gguf(tiny(name).gguf(layout="native"))
    idle = []
    for tensor in weights.tensors.values():
        neutral = tensor.rows == 1 and tensor.name.endswith(("weight", "scale"))
        wiped = Tensor.of(tensor.name, np.full(tensor.shape, float(neutral)))
        if not fails(tiny(name), arch.trace(altered(weights, tensors={tensor.name: wiped}))):
            idle.append(tensor.name)
    # Without rotation, a bias on K adds the same to each of a query's scores.
    assert idle == {
        "opt": [n for n in weights.tensors if "attn_k.bias" in n],
        # The last norm undoes it.
        "gemma4": ["blk.3.layer_output_scale.weight"],
        "gemma4moe": ["blk.1.layer_output_scale.weight"],
        "phi3": ["rope_factors_short.weight"],  # which has a variant of its own
    }.get(name.removesuffix("-350m"), [])


@pytest.mark.parametrize(
    ("name", "tensor", "unconverted"),
    [
        ("gemma2", "blk.0.attn_q.weight", "model.layers.0.self_attn.q_proj.weight"),  # query scale
        ("gemma2", "output_norm.weight", "model.norm.weight"),  # 1 + w
        ("opt", "position_embd.weight", "model.decoder.embed_positions.weight"),  # the offset
        ("gptj", "blk.0.attn_k.weight", "transformer.h.0.attn.k_proj.weight"),  # the pairs
        ("deci", "blk.2.attn_k.weight", "model.layers.2.self_attn.k_proj.weight"),
        ("gemma3", "blk.0.attn_k_norm.weight", "model.layers.0.self_attn.k_norm.weight"),
        ("granite", "blk.0.attn_q.weight", "model.layers.0.self_attn.q_proj.weight"),
        ("gptneox", "blk.0.attn_qkv.bias", "gpt_neox.layers.0.attention.query_key_value.bias"),
        *(  # the order of the value heads
            ("qwen35", f"blk.0.{ours}", f"model.layers.0.linear_attn.{theirs}")
            for ours, theirs in [
                ("attn_qkv.weight", "in_proj_qkv.weight"),
                ("ssm_conv1d.weight", "conv1d.weight"),
                ("ssm_dt.bias", "dt_bias"),
                ("ssm_out.weight", "out_proj.weight"),
            ]
        ),
        ("gpt2", "blk.0.attn_output.weight", "transformer.h.0.attn.c_proj.weight"),  # transposed
    ],
)
def test_a_skipped_transform_fails(name, tensor, unconverted):
    weights = read_gguf(tiny(name).gguf())
    converted = weights.tensors[tensor]
    values = floats(open_checkpoint(tiny(name).folder).tensors[unconverted], 0, converted.rows)
    raw = Tensor.of(tensor, values.reshape(converted.shape))
    assert fails(tiny(name), arch.trace(altered(weights, tensors={tensor: raw})))


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}, "llama.rope.scaling.factor"),
        ("llama", {}, "llama.rope.freq_base"),
        ("mistral", {"sliding_window": 8}, "llama.attention.sliding_window"),
        ("gemma3", {}, "gemma3.rope.freq_base_swa"),
        ("gemma3", {}, "gemma3.rope.scaling.factor"),
        ("gemma3", {}, "gemma3.attention.sliding_window_pattern"),
        ("gemma4", {}, "gemma4.rope.freq_base_swa"),
        ("gemma4", {}, "gemma4.final_logit_softcapping"),
        ("granite", {}, "granite.embedding_scale"),
        ("granite", {}, "granite.residual_scale"),
        ("granitemoe", {}, "granitemoe.attention.scale"),
        ("ministral3", {}, "mistral3.rope.scaling.yarn_log_multiplier"),
        ("gptneox", {}, "gptneox.rope.freq_base"),
    ],
)
def test_a_dropped_key_fails(name, settings, key):
    model = tiny(name, **settings)
    assert fails(model, arch.trace(altered(read_gguf(model.gguf()), {key: None})))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("granite", "granite.logit_scale", 1.0), ("gptneox", "gptneox.use_parallel_residual", False)],
)
def test_a_changed_key_fails(name, key, value):
    assert fails(tiny(name), arch.trace(altered(read_gguf(tiny(name).gguf()), {key: value})))


@pytest.mark.parametrize(
    ("name", "constant", "value"),
    [
        ("gpt-oss", "ggufsmith.graph.ops.CLAMP", 1e9),
        ("gpt-oss", "ggufsmith.graph.ops.CLAMPED_SLOPE", 1),
        ("smollm3", "ggufsmith.arch.smollm3._PERIOD", 5),
    ],
)
def test_a_changed_constant_fails(name, constant, value, monkeypatch):
    weights = read_gguf(tiny(name).gguf())
    monkeypatch.setattr(constant, value)
    assert fails(tiny(name), arch.trace(weights))


def test_each_layer_of_a_decilm_keeps_its_own_kv_heads():
    weights = read_gguf(tiny("deci").gguf())
    assert weights.metadata["deci.attention.head_count_kv"].tolist() == [4, 2, 1]
    assert [(op.kv_heads, op.k.width) for op in arch.trace(weights).attentions] == [
        (4, 64),
        (2, 32),
        (1, 16),
    ]
