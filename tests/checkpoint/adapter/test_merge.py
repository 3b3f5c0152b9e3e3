"""Adapters, against PEFT running them unmerged."""

import shutil

import psutil
import pytest
import torch
import transformers

import ggufsmith
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Tensor
from ggufsmith.evaluate.verify import verify
from support.adapters import distance, edit, trained
from support.command import attempt, refusal, succeed
from support.edits import converted, load_state, same_model, save_state, with_state
from support.measures import mean_kl
from support.releases import since
from support.tiny import IDS, tiny, transformers_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TIED = {"tie_word_embeddings": True}
BOTH_ENDS = ["embed_tokens", "lm_head"]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that a tiny matrix is merged in several, as a real one is."""
    whole = Tensor.row_blocks
    monkeypatch.setattr(Tensor, "row_blocks", lambda self, *_, **__: whole(self, 1500, 1))


CASES = {
    "plain": ("llama", {}, {}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "patterns": (
        "llama",
        {},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 20}},
    ),
    "dora": (
        "llama",
        {},
        {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]},
    ),
    "embedding and head": ("llama", {}, {"target_modules": BOTH_ENDS}),
    "saved modules": ("llama", {}, {"modules_to_save": [*BOTH_ENDS, "input_layernorm"]}),
    "trained tokens": ("llama", {}, {"trainable_token_indices": IDS[:3]}),
    "tied": ("llama", TIED, {}),
    "tied, on the embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied, on the head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied, saved embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, saved head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "kept tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied, saved": (
        "llama",
        TIED,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tied, trained tokens": ("llama", TIED, {"trainable_token_indices": IDS[:3]}),
    "gemma2 with saved norms": ("gemma2", {}, {"modules_to_save": ["post_feedforward_layernorm"]}),
    "gpt2's transposed matrices": ("gpt2", {}, {"use_dora": True}),
    "gpt2, which ensure_weight_tying leaves alone": (
        "gpt2",
        {},
        {"target_modules": ["wte"], "ensure_weight_tying": True},
    ),
    "tied, trained tokens and a head": (
        "llama",
        TIED,
        {"target_modules": ["lm_head"], "trainable_token_indices": IDS[:3]},
    ),
    "tied, other tokens for the head": (
        "llama",
        TIED,
        {"trainable_token_indices": {"embed_tokens": IDS[:2], "lm_head": IDS[2:5]}},
    ),
    "kept tied, with a rank of its own": (
        "llama",
        TIED,
        {
            "target_modules": BOTH_ENDS,
            "ensure_weight_tying": True,
            "rank_pattern": {"embed_tokens": 2},
        },
    ),
    "velora": ("llama", {}, {"velora_config": {"num_groups": 4}}),
    "gptj with biases": ("gptj", {}, {"bias": "all"}),
    "opt with lora_bias": ("opt", {}, {"lora_bias": True}),
}
LATER = ("kept tied", "tied, other tokens for the head", "velora")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[since("peft", "0.22", "trains no such one")] * (case in LATER))
        for case in CASES
    ],
)
def test_the_merged_model_is_the_one_that_was_trained(tmp_path, case):
    name, changes, settings = CASES[case]
    base = tiny(name, **changes)
    model = trained(base, tmp_path / "tuned", **settings)
    assert mean_kl(transformers_logits(model, IDS), base.logits()) > 1e-3
    succeed("convert", base.folder, "--lora", tmp_path / "tuned", "-o", tmp_path / "m.gguf")
    assert distance(model, tmp_path / "m.gguf") < 1e-5
    if case in ("tied", "kept tied", "kept tied, saved", "tied, trained tokens"):
        assert "output.weight" not in read_gguf(tmp_path / "m.gguf").tensors


@pytest.mark.parametrize("settings", [{"modules_to_save": BOTH_ENDS}, {}], ids=["saved", "resized"])
@pytest.mark.parametrize("changes", [{}, TIED], ids=["untied", "tied"])
def test_added_tokens_come_with_the_adapters_tokenizer(tmp_path, settings, changes):
    base, folder = tiny(**changes), tmp_path / "tuned"
    model = trained(base, folder, rows=514, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder)
    tokenizer.add_tokens(["<|a|>", "<|b|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    path = converted(folder)
    assert distance(model, path) < 1e-5
    assert verify(path, folder, context=8).proved
    assert ggufsmith.load_tokenizer(path).encode("<|b|>", add_special=False) == [513]


@pytest.fixture
def adapter(tmp_path):
    trained(tiny(), tmp_path / "tuned")
    return tmp_path / "tuned"


@pytest.fixture
def expected(adapter, tmp_path):
    return converted(tiny().copy(tmp_path / "base"), lora=adapter)


def test_an_adapter_alone_finds_its_base(adapter, expected):
    assert same_model(converted(adapter), expected)
    assert read_gguf(expected).metadata["general.name"] == "tuned"
    edit(adapter / "adapter_config.json", base_model_name_or_path="/on/another/machine/base")
    shutil.copy(tiny().folder / "config.json", adapter)
    assert same_model(converted(adapter), expected)
    edit(adapter / "adapter_config.json", base_model_name_or_path="/on/another/machine/gone")
    assert "convert BASE --lora" in refusal("convert", adapter, "--dry-run")


def test_a_pickled_adapter(adapter, expected):
    from safetensors.torch import load

    path = adapter / "adapter_model.safetensors"
    torch.save(load(path.read_bytes()), adapter / "adapter_model.bin")
    path.unlink()
    assert same_model(converted(adapter), expected)
    torch.save({}, adapter / "adapter_model.bin")
    assert "holds no tensors" in refusal("convert", adapter, "--dry-run")


@pytest.mark.parametrize("wrapped_layers", [True, False], ids=["base_layer", "before base_layer"])
def test_an_adapter_saved_inside_the_model(tmp_path, wrapped_layers):
    model = trained(tiny(), tmp_path / "tuned", modules_to_save=["lm_head"])
    state = model.state_dict()
    if not wrapped_layers:
        state = {name.replace(".base_layer", ""): tensor for name, tensor in state.items()}
    folder = with_state(tiny(), tmp_path / "whole", state)
    assert "no adapter_config.json, which holds the adapter's lora_alpha" in refusal(
        "convert", folder
    )
    shutil.copy(tmp_path / "tuned" / "adapter_config.json", folder)
    path = converted(folder)
    assert distance(model, path) < 1e-5
    report = verify(path, folder, context=8)
    assert report.proved and "applied by PEFT" in report.reference


def test_an_adapter_beside_full_weights_is_not_merged_twice(adapter, expected, caplog):
    assert same_model(converted(tiny().copy(adapter)), tiny().gguf())
    assert "add --lora" in caplog.text
    assert same_model(converted(adapter, lora=adapter), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"lora_alpha": None}, "lora_alpha is null, not a number"),
        ({"r": 8}, "not [8, 64]"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {r"(.|.|..)*\3[-+]": 1}}, "timed out"),
        ({"alpha_pattern": {"(a{999}){999}": 1}}, "too many repeats"),
        ({"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
        ({"use_a_later_variant": True}, "the unknown use_a_later_variant"),
        ({"target_modules": ["q_proj"]}, "target_modules and its filters leave out"),
        ({"exclude_modules": ["v_proj"]}, "self_attn.v_proj"),
        ({"modules_to_save": ["norm"]}, "trained model.norm.weight, which it does not hold"),
        ({"trainable_token_indices": [3]}, "trained model.embed_tokens.weight"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, changes, cause):
    edit(adapter / "adapter_config.json", **changes)
    assert cause in refusal("convert", adapter, "--dry-run")


def test_a_lora_bias_that_the_base_has_no_place_for(tmp_path):
    trained(tiny(), tmp_path / "tuned", lora_bias=True)
    assert "its lora_bias adds biases" in refusal("convert", tmp_path / "tuned", "--dry-run")


def test_another_models_adapter_is_refused(adapter):
    line = refusal("convert", tiny("gemma2").folder, "--lora", adapter, "--dry-run")
    assert "use the base model" in line


def test_an_untrained_adapter_gets_a_notice(adapter):
    path = (adapter / "adapter_model.safetensors").rename(adapter / "model.safetensors")
    state = {name: t * ("lora_B" not in name) for name, t in load_state(adapter).items()}
    path.unlink()
    save_state(state, adapter / "adapter_model.safetensors")
    assert "every lora_B is zero" in attempt("convert", adapter, "--dry-run").err


def test_running_an_adapter_notices_that_its_base_has_changed(tmp_path):
    trained(tiny(), tmp_path / "tuned")
    base = tiny().copy(tmp_path / "base")
    edit(tmp_path / "tuned" / "adapter_config.json", base_model_name_or_path=str(base))
    before = ggufsmith.load(tmp_path / "tuned", backend="numpy").logits(IDS)
    with_state(tiny(), base, {name: 2 * x for name, x in load_state(base).items()})
    assert mean_kl(before, ggufsmith.load(tmp_path / "tuned", backend="numpy").logits(IDS)) > 0.1


def test_a_number_too_large_for_a_float_is_refused(adapter):
    edit(adapter / "adapter_config.json", lora_alpha=10**400)
    assert "lora_alpha is 1000" in refusal("convert", adapter, "--dry-run")


def test_the_file_names_both_licences(adapter, tmp_path):
    base = tiny().copy(tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: mine\n---\n")
    (adapter / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    metadata = read_gguf(converted(base, lora=adapter)).metadata
    assert metadata["general.license"] == "cc-by-nc-4.0 AND other"
    assert metadata["general.license.name"] == "cc-by-nc-4.0 AND mine"


def test_no_file_stays_open_to_hold_its_disk_space(tmp_path):
    trained(tiny("gpt2"), tmp_path / "tuned")
    converted(tiny("gpt2").copy(tmp_path / "base"), lora=tmp_path / "tuned")
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
