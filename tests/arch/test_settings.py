"""Each setting that transformers knows, changed: we compute what it does, or refuse by name.

The settings come from the installed transformers, so one that is new there is tried here too.
"""

import inspect
import json
import re
import warnings
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from transformers import cache_utils, masking_utils, modeling_rope_utils

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.arch.registry import architectures
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.view import map_tensors
from ggufsmith.container import Tensor, Weights
from ggufsmith.errors import Error
from support.measures import mean_kl
from support.releases import since
from support.running import MOST_KL, graph_logits
from support.tiny import LLAMA3, NAMES, YARN, fixture

pytestmark = since("transformers", "5.27", "does not declare its settings as these tests read them")

FAMILIES = sorted(
    {c.model_types[0] for c in architectures() if c.is_causal and not (c.stands_for or c.own_code)}
)
CONFIGS = {
    fixture(name)["config"]["model_type"]: fixture(name)["config"]
    for name in sorted(NAMES, key=len, reverse=True)
}
CONFIGS["gemma4_unified_text"] = CONFIGS["gemma4_text"] | {
    "architectures": ["Gemma4UnifiedForCausalLM"],
    "model_type": "gemma4_unified_text",
}
IDS = [(7 * i * i + 3) % 32 for i in range(14)]
SLIDING, FULL = "sliding_attention", "full_attention"
ALWAYS_SLIDING = ("gemma2", "gemma3_text", "olmo3", "gpt_oss", "gemma4_text", "gemma4_unified_text")
LINEAR = {"rope_type": "linear", "factor": 3.0}

# Where a setting's type does not suggest values, or not the ones that matter.
VALUES = {
    **dict.fromkeys(["hidden_act", "hidden_activation", "activation_function"], ("relu", "gelu")),
    **dict.fromkeys(["hidden_size", "n_embd", "word_embed_proj_dim"], (32,)),
    **dict.fromkeys(["num_attention_heads", "n_head"], (8,)),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_key_value_heads"], (1,)),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "vocab_size"], (40,)),
    **dict.fromkeys(["rope_parameters", "rope_scaling"], (LINEAR, {FULL: LINEAR, SLIDING: LINEAR})),
    **dict.fromkeys(["is_causal", "use_bidirectional_attention"], (True, False, None)),
    **dict.fromkeys(["num_experts", "num_local_experts"], (5,)),
    "num_experts_per_tok": (1,),
    "mlp_only_layers": ([1],),
    "no_rope_layers": ([1, 1], [0, 1]),
    "no_rope_layer_interval": (2,),
    "sliding_window_pattern": (1, 2),
    "rope_local_base_freq": (20.0,),
    "rotary_pct": (1.0,),
    "rotary_emb_base": (20.0,),
    **dict.fromkeys(["head_dim", "global_head_dim"], (8,)),
    **dict.fromkeys(["num_global_key_value_heads", "full_attention_interval"], (1,)),
    "num_kv_shared_layers": (0, 1, 3),
    "sliding_window": (4, None),
    "attention_chunk_size": (4,),
    "max_window_layers": (0, 9),
    "layer_types": ([FULL] * 2, [SLIDING] * 2, [FULL, SLIDING], ["chunked_attention"] * 2),
    "per_layer_config": ({"1": {"sliding_window": 4}}, {"0": {"skip": ["mlp"]}}),
    "kv_sharing_modes": (["store", "reuse"],),
    "rope_theta": (20.0,),
    "partial_rotary_factor": (0.5,),
    "original_max_position_embeddings": (8,),
}
# By the start of a family's name, where transformers cannot run those.
OWN_VALUES = {
    "qwen3_5": {"num_hidden_layers": (3,)},
    "gemma4_": {
        "num_hidden_layers": (4,),
        "layer_types": ([FULL] * 4, [SLIDING] * 4, [FULL, SLIDING] * 2, ["chunked_attention"] * 4),
    },
}
# Labels, storage, training, other heads, images, and masks that no family of ours asks for.
UNTRIED = re.compile(
    r"_.*implementation|transformers_version|architectures|dtype|return_dict|id2label|label2id"
    r"|num_labels|problem_type|summary_.*|(classifier|hidden)_dropout|index_group_size"
    r"|number_of_conv_states|get_text_config|output_router_logits"
    r"|(text|vision)_config|image_token_id|mm_tokens_per_image"
)
OTHER_SENSES = re.compile(
    r"class (\w*(Vision|Audio|Multimodal|Clippable)|(Gemma4|Gemma4Unified|Qwen3_5|Qwen3_5Moe)"
    r"(Model|PreTrainedModel|ForConditionalGeneration)\()"
)
ROPE_VALUES = {
    "rope_theta": (20.0,),
    "rope_type": (*modeling_rope_utils.ROPE_INIT_FUNCTIONS, "default"),
    "original_max_position_embeddings": (8,),
    "partial_rotary_factor": (0.5,),
    "truncate": (False, None),
    "factor": (2.0, None),
    **dict.fromkeys(["short_factor", "long_factor"], ([2.0] * 8,)),
    "mrope_section": ([2, 3, 3],),
}


@cache
def settings_of(family):
    """By name, the values to try: the config's fields and aliases, and all that code asks of it."""
    config_class = transformers.CONFIG_MAPPING[family]
    modeling = import_module(config_class.__module__.replace("configuration_", "modeling_"))
    readers = modeling, masking_utils, cache_utils.get_layer_types_and_kwargs
    definitions = re.split(r"\n(?=class |def )", "".join(map(inspect.getsource, readers)))
    code = "".join(each for each in definitions if not OTHER_SENSES.match(each))
    code = re.sub(r'""".*?"""', "", code, flags=re.DOTALL)
    declared = {field.name: field for field in fields(config_class)}
    names = {*declared, *config_class.attribute_map, "rope_scaling", "rope_theta"}
    names |= set(re.findall(r'config(?:\.|, ")(\w+)', code))
    names |= set(re.findall(r'kwargs\.(?:get|pop)\("(\w+)', inspect.getsource(config_class)))
    if "rope_parameters" in declared:
        names |= {"partial_rotary_factor"}
    return {
        name: (VALUES | OWN_VALUES.get(family[:7], {})).get(name)
        or suggested(name, declared.get(name))
        for name in sorted(names)
        if not UNTRIED.fullmatch(name)
    }


def suggested(name, field):
    kind = str(field and field.type)
    nulls = (None,) if "None" in kind and field and field.default is not None else ()
    for word, values in (("bool", (True, False)), ("float", (0.5,)), ("int", (4,))):
        if word in kind:
            return (*values, *nulls)
    pytest.fail(f"transformers reads {name}: see what it does, and give it values to try")


def small(family):
    config = CONFIGS[family]
    config = {k: v for k, v in config.items() if not k.endswith("_token_id")} | {"vocab_size": 32}
    config["pad_token_id"] = None
    config |= {"vocab_size_per_layer_input": 32} if family == "gemma4_text" else {}
    known = {field.name for field in fields(transformers.CONFIG_MAPPING[family])}
    telling = {"num_hidden_layers": 2, "sliding_window": 6, "max_window_layers": 1}
    config |= {"sliding_window_pattern": 2} if "sliding_window_pattern" in config else {}
    config |= {name: value for name, value in telling.items() if name in known}
    if family.startswith("qwen3_5"):
        config |= {"layer_types": None, "full_attention_interval": 2, "rope_theta": 100.0}
    if family.startswith("gemma4"):
        config |= {"num_hidden_layers": 4, "num_experts": 5, "top_k_experts": 2}
        config |= {"moe_intermediate_size": 8}
    return config


def theirs(config, folder):
    """The model's tensors, its logits, and the last of them again by way of the cache."""
    (folder / "config.json").write_text(json.dumps(config))
    loaded = transformers.AutoConfig.from_pretrained(folder)
    if config["model_type"] in ALWAYS_SLIDING and not loaded.sliding_window:  # which it fails on
        loaded.sliding_window = len(IDS)
    model = transformers.AutoModelForCausalLM.from_config(loaded, attn_implementation="eager")
    generator, ids = torch.Generator().manual_seed(0), torch.tensor([IDS])
    with torch.no_grad():
        for x in model.eval().parameters():
            noise = torch.randn(x.shape, generator=generator)
            x.copy_(x + 0.3 * noise if x.ndim == 1 else 1.5 * noise / x.shape[-1] ** 0.5)
        start = model(ids[:, :-1], use_cache=True)
        last = model(ids[:, -1:], past_key_values=start.past_key_values, use_cache=True)
    scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
    held = [*model.named_parameters(), *scalars]
    tensors = {name: Tensor.of(name, x.detach().numpy()) for name, x in held}
    return tensors, start.logits[0].numpy(), last.logits[0].numpy()


def fault(config, name, folder):
    """What is wrong with our reading of the setting `name`, if anything."""
    source = Config("config.json", config)
    try:
        architecture = arch.from_config(source, "native")
    except Error as error:
        return None if name in str(error) else f"refused without its name: {error}"
    try:
        with warnings.catch_warnings(action="ignore"):
            tensors, start, last = theirs(config, folder)
    except Exception as error:
        return f"accepted, and transformers cannot run it: {error!r}"
    tensors = map_tensors(architecture, Checkpoint("model", Path(), source, tensors))
    ours = graph_logits(arch.trace(Weights("model", architecture.metadata(), tensors)), IDS)
    if not (kl := mean_kl(start, ours[:-1])) <= MOST_KL:
        return f"KL {kl:.1e}"
    if not (kl := mean_kl(last, ours[-1:])) <= MOST_KL and name not in str(architecture.omission()):
        return f"KL {kl:.1e} in generation, and nothing said"
    return None


def faults(changes, config_with, folder):
    """The changes that we take for no change at all are tried together, to save time."""

    def reading(settings):
        with suppress(Error):
            return arch.from_config(Config("config.json", config_with(settings)), "native")

    usual, alone, groups = reading({}), [], [{}]
    for name, value in changes:
        if reading({name: value}) != usual:
            alone.append((name, value))
        elif free := [group for group in groups if name not in group]:
            free[0][name] = value
        else:
            groups.append({name: value})
    found = [(n, value, fault(config_with({n: value}), n, folder)) for n, value in alone]
    for group in groups:
        if together := fault(config_with(group), "no refusal", folder):
            found += [(n, x, fault(config_with({n: x}), n, folder)) for n, x in group.items()]
            found.append(("together", list(group), together))
    return [each for each in found if each[2]]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_setting_is_obeyed_or_refused_by_name(family, tmp_path):
    config = small(family)
    changes = [(name, value) for name, values in settings_of(family).items() for value in values]
    assert not (found := faults(changes, lambda settings: config | settings, tmp_path)), str(found)


@pytest.mark.parametrize("scaling", [YARN, LLAMA3], ids=["yarn", "llama3"])
def test_each_rope_parameter_is_obeyed_or_refused_by_name(scaling, tmp_path):
    def changed(settings):
        return small("llama") | {"rope_parameters": scaling | {"rope_theta": 99.0} | settings}

    names = modeling_rope_utils.RopeParameters.__annotations__
    changes = [(name, value) for name in names for value in ROPE_VALUES.get(name, (2.0,))]
    changes.remove(("rope_type", "llama3"))  # which needs other settings too
    changes.remove(("mscale_all_dim", 2.0))  # which counts only beside mscale
    assert not faults(changes, changed, tmp_path)
    outside = small("llama") | {"rope_scaling": scaling, "original_max_position_embeddings": 8}
    assert not fault(outside, "no refusal", tmp_path)
    assert not fault(changed({"mscale_all_dim": 2.0}), "no refusal", tmp_path)
    assert not fault(changed({"mscale_all_dim": 2.0, "mscale": 1.0}), "mscale_all_dim", tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_other_families_settings_are_ignored(family, tmp_path):
    own, foreign = settings_of(family), {}
    for other in FAMILIES:
        foreign |= {name: x[0] for name, x in settings_of(other).items() if name not in own}
    foreign.pop("rope_parameters", None)  # which transformers validates in any config
    assert {"attention_bias", "n_inner"} & foreign.keys()
    assert not fault(small(family) | foreign, "no refusal", tmp_path)
