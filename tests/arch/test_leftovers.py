"""Configs as trainers and editors leave them: converted as meant, or refused with a cure."""

import json
import re

import pytest

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.errors import Error
from ggufsmith.evaluate.verify.models import build_model
from support.command import attempt
from support.measures import mean_kl
from support.running import MOST_KL, file_logits
from support.tiny import IDS, YARN, fixture, tiny, transformers_logits

SLIDING, FULL = "sliding_attention", "full_attention"
CODE = {"AutoModelForCausalLM": "modeling.Model"}
WINDOW = {"sliding_window": 8}


def read(name, **changes):
    return arch.from_config(Config("config.json", fixture(name)["config"] | changes))


@pytest.mark.parametrize(
    ("name", "meant", "saved"),
    [
        ("qwen3", {}, {"architectures": ["FSDPQwen3ForCausalLM"]}),
        ("qwen3", {}, {"layer_types": [FULL] * 3 + [SLIDING]}),
        ("qwen3", {}, {"layer_types": [FULL]}),
        ("gemma2", {}, {"layer_types": [SLIDING, FULL] * 4}),
        ("mistral", WINDOW, {"architectures": ["LlamaForCausalLM"]}),
        ("mistral", {}, {"layer_types": [FULL] * 2, **WINDOW}),
        ("mistral", {}, {"attention_bias": True, "mlp_bias": True}),
        (
            "qwen2",
            {"rope_scaling": YARN, "max_position_embeddings": 64},
            {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
        ),
    ],
)
def test_the_file_and_verifys_reference_are_the_model_that_was_meant(name, meant, saved, tmp_path):
    model = tiny(name, **meant)
    folder, path = model.copy(tmp_path / "model", **saved), tmp_path / "model.gguf"
    assert attempt("convert", folder, "-o", path, "--layout", "native").status == 0
    assert mean_kl(model.logits(), file_logits(path, IDS)) <= MOST_KL
    reference = build_model(model.config | saved, name)
    reference.load_state_dict(model.model.state_dict())
    assert mean_kl(model.logits(), transformers_logits(reference, IDS)) <= 1e-9


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["PeftModelForCausalLM"]},
        {"architectures": ["AutoModelForCausalLMWithValueHead"]},
        {"architectures": ["LlamaForCausalLMWithValueHead"]},
        {"architectures": ["FSDPLlamaForCausalLM"], "model_type": None},
        {"architectures": ["LlamaModel"]},
        {"architectures": None},
        {"auto_map": {"AutoTokenizer": ["tokenization.Tokenizer", None]}},
        {"per_layer_config": {"0": {"hidden_size": 64, "skip": []}}},
        {"sliding_window": 256},
    ],
    ids=str,
)
def test_a_harmless_leftover_goes_without_a_word(changes):
    assert read("llama", **changes) == read("llama")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"architectures": ["MptForCausalLM"]}, "whatever MptForCausalLM would change"),
        ({"auto_map": CODE}, "the code that auto_map names, which is never run"),
        (WINDOW, "sliding_window = 8"),
    ],
)
def test_what_transformers_passes_over_is_said_once(changes, said, tmp_path):
    outcome = attempt("convert", tiny().copy(tmp_path / "model", **changes), "--dry-run")
    assert (outcome.status, outcome.err.count(said)) == (0, 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification has a"),
        ({"architectures": ["LlamaRewardModel"], "auto_map": CODE}, "LlamaRewardModel has a head"),
        ({"architectures": ["MyLlamaForCausalLM"], "auto_map": CODE}, "own code"),
        ({"architectures": ["LlamaBiModel"], "auto_map": {"AutoModel": "a.B"}}, "own code"),
        ({"model_type": "helium"}, "model_type is 'helium'"),
    ],
)
def test_another_model_is_refused_and_the_way_out_works(changes, cause):
    with pytest.raises(Error, match=cause) as refused:
        read("llama", **changes)
    name, value = re.search(r"set (\w+) to (.*)", refused.value.way_out).groups()
    assert read("llama", **changes | {name: json.loads(value)}).name == "llama"


@pytest.mark.parametrize(
    ("name", "changes", "cause", "cure"),
    [
        ("gemma2", {"layer_types": [SLIDING]}, "1 items for 3", {"layer_types": [SLIDING] * 3}),
        ("mistral", {"layer_types": [SLIDING] * 2}, "sliding_window is not set", WINDOW),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads", {"pruned_heads": {}}),
        ("gpt2", {"scale_attn_weights": None}, "is null", {"scale_attn_weights": True}),
        ("gptj", {"rotary_dim": None}, "rotary_dim is null", {"rotary_dim": 8}),
        ("llama", {"rope_theta": None}, "rope_theta is null", {"rope_theta": 1e4}),
        ("qwen3", {"rope_parameters": {FULL: YARN}}, "type of layer", {"rope_parameters": YARN}),
        ("llama", {"configuration_files": ["config.5.0.json"]}, "another file", {}),
    ],
)
def test_an_unclear_setting_is_refused_by_name(name, changes, cause, cure):
    with pytest.raises(Error, match=cause):
        read(name, **changes)
    assert read(name, **cure)


def test_a_setting_that_a_section_lacks_is_named_with_its_section():
    section = Config("config.json", {"attention": {"heads": None}}).section("attention")
    with pytest.raises(Error, match=r"attention\.heads is missing"):
        section.get("heads", int)
    with pytest.raises(Error, match=r"attention\.heads is null"):
        section.not_null("heads", int, 1)
