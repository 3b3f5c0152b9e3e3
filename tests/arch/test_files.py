"""Loading files: other people's, old ones and damaged ones, and what `inspect` says of them."""

import inspect
import json
import re
from dataclasses import replace

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.arch.qwen2 import Qwen2
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.types import type_with_id
from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from support.command import succeed
from support.measures import mean_kl
from support.running import MOST_KL, altered, altered_file, graph_logits
from support.tiny import FIXTURES, IDS, NAMES, tiny


def weights_of(name, layout="stock"):
    return read_gguf(tiny(name).gguf(layout=layout))


def test_an_outdated_gemma2_gets_the_published_caps_and_a_warning(caplog):
    model = tiny("gemma2", attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    current = read_gguf(model.gguf())
    caplog.clear()
    arch.trace(current)
    assert not caplog.messages
    old = {"gemma2.attn_logit_softcapping": None, "gemma2.final_logit_softcapping": None}
    graph = arch.trace(altered(current, old | {"gemma2.attention.sliding_window_pattern": None}))
    (notice,) = caplog.messages
    assert "attn_logit_softcapping = 50, gemma2.final_logit_softcapping = 30" in notice
    assert mean_kl(model.logits(), graph_logits(graph, IDS)) <= 1e-9


def test_a_gptj_with_only_the_community_patchs_keys_runs():
    absent = ("attention.head_count_kv", "attention.key_length", "attention.value_length")
    keys = dict.fromkeys(f"gptj.{key}" for key in (*absent, "rope.freq_base", "vocab_size"))
    graph = arch.trace(altered(weights_of("gptj", "native"), keys))
    assert mean_kl(tiny("gptj").logits(), graph_logits(graph, IDS)) <= MOST_KL


@pytest.mark.parametrize(("name", "host"), [("gptj", "phi2"), ("opt", "mpt")])
def test_a_real_file_of_the_borrowed_architecture_is_refused(name, host):
    with pytest.raises(Error, match=f"cannot run the architecture {host};"):
        arch.trace(altered(weights_of(name), {"ggufsmith.architecture": None}))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite", "granite.rope.scaling.finetuned", False),
        ("ministral3", "mistral3.rope.scaling.yarn_beta_fast", 16.0),
        ("qwen3", "qwen3.expert_count", 8),
        ("llama", "llama.attention.causal", False),
        ("opt", "mpt.attention.causal", False),
        ("opt", "mpt.attention.max_alibi_bias", 8.0),
    ],
)
def test_a_key_that_only_llama_cpp_obeys_is_refused(name, key, value):
    with pytest.raises(Error, match=key):
        arch.trace(altered(weights_of(name), {key: value}))


@pytest.mark.parametrize(
    ("name", "tensor", "values"),
    [
        ("opt", "blk.0.ffn.act.scales", np.arange(96.0)),
        ("nemotron", "rope_freqs.weight", np.zeros(8)),
        ("llama", "blk.2.attn_norm.weight", np.ones(64)),
        ("gpt2", "position_embd.weight", np.ones((8, 64))),
        ("gptj", "token_embd.weight", np.ones((500, 64))),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(name, tensor, values):
    with pytest.raises(Error, match=tensor.removesuffix(".weight")):
        arch.trace(altered(weights_of(name), tensors={tensor: Tensor.of(tensor, values)}))


def test_a_tensor_of_integers_is_refused():
    weights, name = weights_of("llama"), "output_norm.weight"
    with pytest.raises(Error, match="stored as I32"):
        arch.trace(
            altered(weights, (), {name: replace(weights.tensors[name], type=type_with_id(26))})
        )


HOSTILE = (
    *(None, 0, 1, 3, 32, -1, 1 << 31, np.uint64(1 << 63), 1e-45, np.nan, np.inf, -1.0, "x", True),
    *(["x"], np.array([], np.int32), np.array([0, 0]), np.array([4, 2]), np.array([4, -2, 1])),
)


@pytest.mark.parametrize("layout", ["stock", "native"])
@pytest.mark.parametrize("name", NAMES)
def test_whatever_passes_trace_is_safe_for_a_back_end(name, layout):
    weights = weights_of(name, layout)
    prefix = weights.metadata["general.architecture"]
    for key in [key for key in weights.metadata if key.startswith(prefix) or "architecture" in key]:
        for value in HOSTILE:
            try:
                graph = arch.trace(altered(weights, {key: value}))
            except Error:
                continue
            for op in graph.ops:
                assert fits(op), (key, value, op)


def fits(op):
    """What native code takes for granted."""
    match op:
        case ops.Linear():
            bias = op.bias.shape if op.bias else (op.out.width,)
            return (op.weight.shape, bias) == ((op.out.width, op.x.width), (op.out.width,))
        case ops.Columns():
            return 0 <= op.start <= op.x.width - op.out.width
        case ops.Norm():
            return op.x.width % op.group == 0 and 0 <= op.epsilon < np.inf
        case ops.Rope():
            return op.x.width % op.head_width == 0 and 2 * len(op.frequencies) <= op.head_width
        case ops.Attention():
            return (
                op.k.width == op.v.width == op.kv_heads * op.head_width
                and op.heads % op.kv_heads == op.q.width % op.heads == 0
                and (op.window is None or 0 < op.window < 1 << 31)
                and (op.softcap is None or 0 < op.softcap < np.inf)
            )
        case ops.Experts():
            return (
                0 < op.chosen <= op.count == op.gate.shape[0] == op.up.shape[0] == op.down.shape[0]
            )
        case ops.Temperature():
            return 0 < op.period < 1 << 31
        case ops.Add() | ops.Activate():
            return {x.width for x in op.operands().values()} == {op.out.width}
    return op.out.width > 0


def summary(path):
    lines = succeed("inspect", path).partition("\n\n")[0].splitlines()
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in lines)


@pytest.mark.parametrize(
    ("name", "layout", "architecture", "shown_layout", "in_stock"),
    [
        ("llama", "stock", "llama", "stock", "yes$"),
        ("gptj", "stock", "gptj, stored as phi2", "stock", "yes$"),
        ("gptj", "native", "gptj", "native", "no: .*--layout stock"),
        ("opt", "stock", "opt, stored as mpt", "stock", "yes, but it computes ReLU as"),
        ("opt-350m", "stock", "opt", "native", "no: .*norms after"),
    ],
)
def test_inspect_says_what_runs_a_file(name, layout, architecture, shown_layout, in_stock):
    shown = summary(tiny(name).gguf(layout=layout))
    assert (shown["architecture"], shown["layout"]) == (architecture, shown_layout)
    assert shown["runs in ggufsmith"] == "yes"
    assert re.match(in_stock, shown["runs in llama.cpp"])


def test_inspect_does_not_guess_for_an_architecture_that_we_cannot_run(tmp_path):
    path = altered_file(tmp_path / "a.gguf", tiny().gguf(), {"general.architecture": "falcon"})
    shown = summary(path)
    assert shown["runs in ggufsmith"].startswith("no: cannot run the architecture falcon")
    assert shown["runs in llama.cpp"].startswith("unknown")


def test_inspect_counts_each_layers_own_cache():
    report = json.loads(succeed("inspect", tiny("deci").gguf(), "--json"))
    assert report["cache_bytes_per_token"] == (4 + 2 + 1) * 16 * 2 * 2
    assert report["runtimes"]["llama.cpp"] == {"runs": True, "note": None}


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss"])
def test_inspect_counts_the_parameters_that_a_token_uses(name):
    config, sizes = tiny(name).model.config, dict(tiny(name).model.named_parameters())
    total = sum(x.numel() for x in sizes.values())
    stacked = sum(x.numel() for name, x in sizes.items() if ".experts." in name)
    experts = next(len(x) for name, x in sizes.items() if ".experts." in name)
    unchosen = stacked - stacked * config.num_experts_per_tok // experts
    assert summary(tiny(name).gguf())["parameters"] == f"{total:,}, {total - unchosen:,} active"


def test_inspect_counts_only_a_ring_for_a_window():
    path = tiny("gemma3", max_position_embeddings=2048).gguf()
    positions = 2048 + 2 * (8 - 1 + ops.REWIND)  # one full layer, and two with a window of 8
    assert json.loads(succeed("inspect", path, "--json"))["cache_bytes"] == positions * 2 * 64 * 2


def test_the_example_of_adding_an_architecture_is_the_real_code():
    page = (FIXTURES.parent / "docs" / "adding-an-architecture.md").read_text()
    assert re.findall(r"```python\n(.*?)```", page, re.DOTALL) == [inspect.getsource(Qwen2)]
