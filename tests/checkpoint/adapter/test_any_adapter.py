"""Whatever PEFT can train and save converts to PEFT's function, or is refused by name."""

import dataclasses
import tempfile
from pathlib import Path

import peft
import pytest
from hypothesis import HealthCheck, event, given, reject, settings
from hypothesis import strategies as st

from ggufsmith import arch
from ggufsmith.checkpoint.adapter import settings as fields
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.errors import Error
from ggufsmith.evaluate.verify.reference import Reference
from support import peers
from support.adapters import distance, logits_with, reloaded, trained
from support.measures import mean_kl
from support.running import MOST_KL
from support.tiny import IDS, tiny, transformers_logits

pytestmark = pytest.mark.filterwarnings("ignore")

# The embedding, then matrices, then a norm.
MODULES = {
    "llama": ("embed_tokens", "q_proj", "v_proj", "down_proj", "input_layernorm"),
    "gemma2": ("embed_tokens", "k_proj", "o_proj", "up_proj", "norm"),
    "qwen2": ("embed_tokens", "q_proj", "o_proj", "gate_proj", "post_attention_layernorm"),
    "gpt2": ("wte", "c_attn", "c_proj", "wpe", "ln_1"),
    "gptj": ("wte", "q_proj", "out_proj", "fc_in", "ln_f"),
    "opt": ("embed_tokens", "q_proj", "out_proj", "fc1", "final_layer_norm"),
}
VARIANTS = [
    {},
    {"use_dora": True},
    {"use_rslora": True},
    {"use_dora": True, "use_rslora": True},
    {"lora_bias": True},
    {"bias": "all"},
    {"bias": "lora_only"},
    {"velora_config": {"num_groups": 4}},
    {"monteclora_config": {"num_samples": 2}},
    *({"init_lora_weights": start} for start in (False, "gaussian", "orthogonal", "mica", "nora")),
    {"init_lora_weights": "olora"},
    {"alora_invocation_tokens": IDS[5:7], "task_type": "CAUSAL_LM"},
]
REFUSED_BY_NAME = ("lora_bias", "init_lora_weights olora", "alora_invocation_tokens")


def some(items, least=0):
    return st.lists(st.sampled_from(items), min_size=least, max_size=3, unique=True)


def rarely(strategy):
    return st.one_of(st.none(), st.none(), strategy)


@st.composite
def adapters(draw):
    name = draw(st.sampled_from(sorted(MODULES)))
    embedding, *matrices, norm = MODULES[name]
    ends, ids = [embedding, "lm_head"], st.sampled_from([IDS[:2], IDS[2:5], [IDS[1], IDS[0]]])
    targets = some([*ends, *matrices], 1)
    patterns = st.sampled_from([*ends, *matrices, r"1\..*", f"^.*0.*{matrices[0]}"])
    chosen = {
        "target_modules": st.one_of(
            targets, targets.map(lambda names: f".*({'|'.join(names)})"), st.just("all-linear")
        ),
        "ensure_weight_tying": st.booleans(),
        "exclude_modules": rarely(some(matrices, 1)),
        "layers_to_transform": rarely(rarely(st.sampled_from([0, [1], [0, 1]]))),
        "modules_to_save": rarely(some([*ends, norm, "mlp", matrices[0]], 1)),
        "rank_pattern": st.dictionaries(patterns, st.sampled_from([2, 6]), max_size=2),
        "alpha_pattern": st.dictionaries(patterns, st.sampled_from([1, 2.5, 9]), max_size=2),
        "trainable_token_indices": rarely(
            ids | st.dictionaries(st.sampled_from(ends), ids, min_size=1)
        ),
    }
    tied, variant = draw(st.sampled_from([True, True, False])), draw(st.sampled_from(VARIANTS))
    return name, tied, draw(st.fixed_dictionaries(chosen)) | variant


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(adapters())
def test_it_is_pefts_function_or_is_refused_by_name(case):
    name, tied, chosen = case
    base = tiny(name, tie_word_embeddings=tied)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "tuned"
        try:
            in_training = transformers_logits(trained(base, folder, **chosen), IDS)
            model = reloaded(base, folder)
            survives_saving = mean_kl(in_training, transformers_logits(model, IDS)) < 1e-6
        except Exception:  # PEFT itself has no such adapter
            reject()
        try:
            (path,) = convert(base.folder, folder / "merged.gguf", lora=folder)
        except Error as error:
            event("refused", error.cause[:50])
            named = any(word in error.cause for word in REFUSED_BY_NAME)
            if chosen.get("init_lora_weights") in ("orthogonal", "mica"):  # which undo the tying
                named |= "ensure_weight_tying" in error.way_out
            assert named or not survives_saving
        else:
            event("converted")
            assert distance(model, path) < 1e-5
            (merging,) = Reference(open_checkpoint(base.folder, lora=folder)).checks()
            assert merging.passed
            assert_beside_or_refused(base, folder, transformers_logits(model, IDS))


def assert_beside_or_refused(base, folder, wanted):
    """With a GGUF base: as it is, and as an adapter GGUF in llama.cpp."""
    try:
        assert mean_kl(wanted, logits_with(base.gguf(), folder)) < 1e-5
        event("runs beside")
        (file,) = convert(folder, folder, adapter_only=True)
        stored = read_gguf(base.gguf())
        if not arch.from_weights(stored).stock_obstacle(stored.tensors):
            assert mean_kl(wanted, peers.stock_logits(base.gguf(), IDS, lora=file)) <= MOST_KL
            event("runs in llama.cpp")
    except Error as error:
        assert error.way_out.startswith("merge it into the checkpoint")


def test_every_field_of_pefts_config_has_been_placed():
    placed = {*fields.HONOURED, *fields.HARMLESS, *fields.PEFT_MERGES, *fields.NOTHING_MERGES}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= placed
