"""Every architecture and variant gives transformers' logits, in our back ends and in llama.cpp."""

import json

import pytest

from ggufsmith import arch
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.container.reader import read_gguf
from support import peers
from support.measures import mean_kl
from support.running import MOST_KL, file_logits
from support.tiny import FIXTURES, IDS, LLAMA3, NAMES, STOCK_NAMES, YARN, fixture, tiny

SLIDING, FULL = "sliding_attention", "full_attention"
ATTENTION, FFN, NOTHING = {"n_heads_in_group": 2}, {"ffn_mult": 1.0}, {"no_op": True}


def blocks(*pairs):
    configs = [{"attention": attention, "ffn": ffn} for attention, ffn in pairs]
    return {"num_hidden_layers": len(pairs), "block_configs": configs}


# "fixture/variant": the settings that differ from the fixture's.
VARIANTS = {
    "llama/70b-grouping": {"num_attention_heads": 8, "num_key_value_heads": 1},
    "llama/tied-with-biases": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 32,
    },
    "llama/linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama/linear-new-dialect": {
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6}
    },
    "llama/llama3": {"rope_scaling": LLAMA3},
    "llama/llama3-new-dialect": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "llama/dynamic-to-the-last-position": {
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
        "max_position_embeddings": len(IDS),
    },
    "llama/yarn": {"rope_scaling": YARN},
    "qwen2/yarn-as-its-card-has-it": {"rope_scaling": YARN, "max_position_embeddings": 64},
    "qwen3/yarn-with-a-wide-ramp": {
        "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "rope_theta": 100.0},
        "max_position_embeddings": 1024,
    },
    "mistral/yarn-and-window": {
        "rope_scaling": {"type": "yarn", "factor": 4},
        "sliding_window": 24,
    },
    "gemma2/yarn": {"rope_scaling": YARN},
    "gpt2/other-scales": {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    "gpt2/untied": {"tie_word_embeddings": False, "n_inner": 96, "activation_function": "gelu"},
    "gptj/tied-and-wholly-rotated": {"tie_word_embeddings": True, "rotary_dim": 32, "n_inner": 96},
    "opt/galactica": {
        "activation_function": "gelu",
        "enable_bias": False,
        "layer_norm_elementwise_affine": False,
    },
    "opt/untied": {"tie_word_embeddings": False},
    "opt/projected": {"word_embed_proj_dim": 32},
    "opt/projected-untied": {"word_embed_proj_dim": 32, "tie_word_embeddings": False},
    "opt/no-final-norm": {"_remove_final_layer_norm": True},
    "gemma2/46-layers": {"num_hidden_layers": 46, "query_pre_attn_scalar": 16},
    "gemma2/27b-pruned": {"query_pre_attn_scalar": 16},
    "gemma2/real-caps": {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma2/no-caps": {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma2/every-third-full": {"layer_types": [SLIDING, SLIDING, FULL]},
    "gemma2/all-sliding": {"layer_types": [SLIDING] * 3},
    "gemma2/all-full": {"layer_types": [FULL] * 3},
    "gemma2/linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "gemma2/untied": {"tie_word_embeddings": False},
    "deci/saved-as-llama": {"model_type": "llama"},
    "nemotron/empty-last-layer": blocks((ATTENTION, FFN), (NOTHING, NOTHING)),
    "nemotron/no-first-attention": blocks((NOTHING, FFN), (ATTENTION, FFN)),
    "qwen2/wide-heads": {"head_dim": 32},
    "mistral/window": {"sliding_window": 8},
    "llama/yarn-of-another-length": {"rope_scaling": YARN | {"attention_factor": 1.4}},
    "gemma3/new-dialect": {
        "rope_scaling": None,
        "layer_types": [SLIDING, FULL, SLIDING],
        "rope_parameters": {
            FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0},
            SLIDING: {"rope_type": "default", "rope_theta": 20.0},
        },
    },
    "gemma3/62-layers": {"num_hidden_layers": 62, "sliding_window_pattern": 6},
    "gemma3/all-full-and-untied": {"layer_types": [FULL] * 3, "tie_word_embeddings": False},
    "phi3/phi-4": {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": 256},
    "phi3/within-the-original": {
        "original_max_position_embeddings": 256,
        "tie_word_embeddings": True,
    },
    "phi3/wide-heads": {"rope_scaling": None, "head_dim": 32},
    "granite/tied-with-biases": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "olmo2/tied-and-scaled": {"tie_word_embeddings": True, "rope_scaling": YARN},
    "olmo3/new-dialect": {
        "rope_scaling": None,
        "rope_parameters": {
            FULL: YARN | {"rope_type": "yarn", "rope_theta": 300.0},
            SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "ministral3/other-mscales": {
        "rope_parameters": fixture("ministral3")["config"]["rope_parameters"] | {"mscale": 0.5}
    },
    "gptneox/in-sequence-and-tied": {"use_parallel_residual": False, "tie_word_embeddings": True},
    "gptneox/new-dialect": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 50.0,
            "partial_rotary_factor": 1.0,
        }
    },
    "qwen35/yarn-as-its-card-has-it": {
        "rope_parameters": fixture("qwen35")["config"]["rope_parameters"]
        | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    },
    "qwen35/a-key-head-each-and-untied": {
        "linear_num_key_heads": 4,
        "linear_conv_kernel_dim": 3,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 0, 0]},
    },
    "gemma4/new-dialect": {
        "per_layer_config": {i: {"head_dim": 64, "num_key_value_heads": 1} for i in "13"},
        "final_logit_softcapping": None,
        "use_double_wide_mlp": False,
        "tie_word_embeddings": False,
    },
    "gemma4/sharing-further-back": {"layer_types": [FULL, SLIDING, SLIDING, FULL]},
    "gemma4moe/12b": {
        "architectures": ["Gemma4UnifiedForCausalLM"],
        "model_type": "gemma4_unified_text",
    },
    "mixtral/one-of-eight": {"num_local_experts": 8, "num_experts_per_tok": 1},
}
NO_STOCK_FORM = {
    *(name for name in NAMES if name not in STOCK_NAMES),
    "opt/no-final-norm",
    "gemma2/all-sliding",
    "gemma2/untied",
    "nemotron/no-first-attention",
    "qwen2/wide-heads",
    "phi3/wide-heads",
    "gemma4/sharing-further-back",
}
CASES = [*NAMES, *VARIANTS]


def model_of(case):
    return tiny(case.partition("/")[0], **VARIANTS.get(case, {}))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("layout", ["stock", "native"])
@pytest.mark.parametrize("case", CASES)
def test_our_back_ends_match_transformers(case, layout, backend):
    model = model_of(case)
    path, wanted = model.gguf(layout=layout), model.logits()
    # In one pass, in chunks that straddle the window, and token by token.
    for step in (len(IDS), 7, 1) if case in NAMES or backend == "cpu" else (len(IDS),):
        assert mean_kl(wanted, file_logits(path, IDS, backend, step)) <= MOST_KL


@pytest.mark.parametrize("build", ["stock", "llama"])
@pytest.mark.parametrize("case", [case for case in CASES if case not in NO_STOCK_FORM])
def test_llama_cpp_matches_transformers(case, build):
    model = model_of(case)
    path = model.gguf(layout="stock")
    ids = IDS[: arch.from_weights(read_gguf(path)).context]
    assert mean_kl(model.logits(ids), peers.stock_logits(path, ids, build=build)) <= MOST_KL


@pytest.mark.parametrize("layout", ["stock", "native"])
@pytest.mark.parametrize("case", CASES)
def test_an_obstacle_is_named_exactly_where_llama_cpp_fails(case, layout):
    model = model_of(case)
    weights = read_gguf(model.gguf(layout=layout))
    obstacle = arch.from_weights(weights).stock_obstacle(weights.tensors)
    if layout == "stock":
        assert bool(obstacle) == (case in NO_STOCK_FORM)
    if obstacle and (layout == "stock" or case in NAMES):
        # It refuses the file, aborts on it, or computes something else.
        with pytest.raises(AssertionError, match=r"error loading model|GGML_ASSERT|mean_kl"):
            assert mean_kl(model.logits(), peers.stock_logits(weights.source, IDS)) <= MOST_KL


@pytest.mark.parametrize("scaling", [{"type": "linear", "factor": 4.0}, LLAMA3, YARN], ids=str)
def test_scaled_positions_match_thousands_of_tokens_in(scaling):
    model = tiny("llama", rope_scaling=scaling, max_position_embeddings=3072)
    ids = (IDS[:47] * 64)[:3000]
    wanted = model.logits(ids)[-64:]
    assert mean_kl(wanted, file_logits(model.gguf(), ids, "cpu")[-64:]) <= MOST_KL
    assert mean_kl(wanted, peers.stock_logits(model.gguf(), ids)[-64:]) <= MOST_KL


@pytest.mark.parametrize("name", STOCK_NAMES)
def test_llama_cpp_tokenizes_as_transformers_does(name):
    from ggufsmith.evaluate.verify.tokenizer import load_tokenizer

    model, text = tiny(name), (FIXTURES / "prose.txt").read_text() + "It'S 12345,  naïve!\n\n"
    tool = peers.stock_tool("llama-tokenize")
    ids = peers.run(tool, "-m", model.gguf(), "--ids", "--stdin", "--no-escape", input=text)
    assert json.loads(ids) == load_tokenizer(open_checkpoint(model.folder))(text)["input_ids"]
