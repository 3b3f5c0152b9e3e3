"""Adapters as trainers leave them. Each way out that a message gives is followed."""

import copy
import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.convert import convert
from ggufsmith.errors import TransientError
from ggufsmith.evaluate.verify import verify
from support.adapters import distance, edit, trained
from support.command import attempt, refusal
from support.edits import converted, load_state, same_model, save_state
from support.mock_hub import mock_hub
from support.tiny import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        hub.add("owner/base", tiny().folder)
        yield hub


def test_an_adapter_in_a_subfolder_is_named(tmp_path):
    base = tiny().copy(tmp_path / "run")
    model = trained(tiny(), base / "lora_adapter")
    said = attempt("convert", base, "--dry-run").err
    (named,) = re.findall(r"an adapter in lora_adapter/.*add --lora (.*)", said)
    assert distance(model, converted(base, lora=named)) < 1e-5
    assert "adapter in" not in attempt("convert", base, "--lora", named, "--dry-run").err
    assert "name one of its folders: lora_adapter" in refusal("convert", base, "--lora", base)


def test_a_repo_with_a_model_and_an_adapter(hub, tmp_path, caplog):
    model = trained(tiny(), tiny().copy(tmp_path / "both"))
    hub.add("owner/both", tmp_path / "both")
    convert("owner/both", dry_run=True)
    assert "if it is not, add --lora owner/both" in caplog.text
    assert distance(model, convert("owner/both", tmp_path / "m.gguf", lora="owner/both")[0]) < 1e-5
    hub.repos["owner/base"]["step-5/adapter_config.json"] = b"{}"
    convert("owner/base", dry_run=True)
    assert "an adapter in step-5/" in caplog.text


def test_a_revision_that_the_base_does_not_have(hub, tmp_path, caplog):
    model = trained(tiny(), folder := tmp_path / "tuned")
    edit(folder / "adapter_config.json", base_model_name_or_path="owner/base", revision="trainer")
    hub.trouble = "down"  # which is no reason to take other weights
    with pytest.raises(TransientError):
        open_checkpoint(folder)
    hub.trouble = None
    assert distance(model, converted(folder)) < 1e-5
    assert "revision trainer; using owner/base's main branch" in caplog.text


def test_the_config_that_an_adapter_was_trained_with(tmp_path, caplog):
    longer = tiny(rope_scaling={"rope_type": "linear", "factor": 4.0})
    model = trained(longer, folder := tmp_path / "tuned")
    edit(folder / "adapter_config.json", base_model_name_or_path=str(tiny().folder))
    shutil.copy(longer.folder / "config.json", folder)
    edit(folder / "config.json", quantization_config={"quant_method": "hqq"})  # as in training
    path = converted(folder)
    assert distance(model, path) < 1e-5
    assert "differs from the base's (rope_scaling)" in caplog.text
    assert verify(path, folder, context=16).proved
    shutil.copy(tiny("gemma2").folder / "config.json", folder)
    assert "is of another model" in refusal("convert", folder)


def test_an_adapter_that_was_trained_untied_on_a_tied_base(tmp_path):
    tied, untied = tiny(tie_word_embeddings=True), tiny()
    ends = {name: x for name, x in load_state(untied.folder).items() if "layers" not in name}
    trained(tied, folder := tmp_path / "tuned")
    path = (folder / "adapter_model.safetensors").rename(folder / "model.safetensors")
    state = load_state(folder) | {f"base_model.model.{name}": x for name, x in ends.items()}
    path.unlink()
    save_state(state, folder / "adapter_model.safetensors")
    assert "put that run's config.json beside it" in refusal("convert", folder)
    shutil.copy(untied.folder / "config.json", folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tied.folder, config=untied.model.config
    )
    assert distance(peft.PeftModel.from_pretrained(base, folder), converted(folder)) < 1e-5


@pytest.fixture
def mlx_adapter(tmp_path):
    """mlx-lm computes x @ lora_a @ lora_b * scale beside each matrix."""
    model, generator = copy.deepcopy(tiny().model), torch.Generator().manual_seed(0)
    folder, state = tmp_path / "adapters", {}
    for name in ("model.layers.1.self_attn.v_proj", "model.layers.1.mlp.down_proj"):
        linear = model.get_submodule(name)
        shapes = (linear.in_features, 2), (2, linear.out_features)
        a, b = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
        linear.register_forward_hook(lambda _, x, y, a=a, b=b: y + 20 * x[0] @ a @ b)
        state |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    folder.mkdir()
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        save_state(state, folder / name)
    settings = {"fine_tune_type": "lora", "model": str(tiny().folder), "num_layers": 1}
    settings |= {"lora_parameters": {"rank": 2, "scale": 20.0, "dropout": 0.0}}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return model, folder


def test_an_mlx_adapter(mlx_adapter):
    model, folder = mlx_adapter
    path = converted(folder)
    assert distance(model, path) < 1e-5
    assert "merged by ggufsmith, since it is MLX's" in verify(path, folder, context=8).reference
    edit(folder / "adapter_config.json", fine_tune_type="dora")
    assert "MLX adapter with fine_tune_type dora" in refusal("convert", folder)


def test_weights_that_the_settings_leave_out_are_used_once_they_are_listed(tmp_path):
    trained(tiny(), folder := tmp_path / "tuned", target_modules=["q_proj", "v_proj"])
    expected = converted(tiny().copy(tmp_path / "base"), lora=folder)
    edit(folder / "adapter_config.json", target_modules=["q_proj"], for_a_trainer=3)
    assert "the unknown for_a_trainer" in refusal("convert", folder)
    edit(folder / "adapter_config.json", for_a_trainer=None)
    named = re.findall(r"model\.layers\S+_proj", refusal("convert", folder))
    edit(folder / "adapter_config.json", target_modules=["q_proj", "k_proj", *named])
    assert (
        "has no weights for model.layers.0.self_attn.k_proj"
        in attempt("convert", folder, "--dry-run").err
    )
    assert same_model(converted(folder), expected)
    edit(folder / "adapter_config.json", init_lora_weights=False)
    assert "k_proj, which it does not hold" in refusal("convert", folder)
