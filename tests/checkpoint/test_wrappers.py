"""A multimodal model converts to its text model."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ggufsmith
from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import verify
from support.measures import mean_kl
from support.running import MOST_KL, file_logits
from support.tiny import IDS, tiny, transformers_logits

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
VISION |= {"num_attention_heads": 2, "patch_size": 14}
SIGHTS = {
    "qwen3": {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4},
    "gemma4": {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
}


def wrapped(kind, name, folder, **settings):
    """The fixture `name` inside a wrapper, which is saved in `folder`."""
    text = tiny(name, tie_word_embeddings=settings.get("tie_word_embeddings", True))
    outer = {"text_config": text.config, "vision_config": VISION, "image_token_index": 1}
    outer |= {"vision_config": VISION | SIGHTS.get(kind.partition("_")[0], {})}
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(outer | settings)))
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    model.model.language_model.load_state_dict(text.model.model.state_dict())
    model.lm_head.load_state_dict(text.model.lm_head.state_dict())
    model.save_pretrained(text.copy(folder))
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("gemma3", "gemma3", {"mm_tokens_per_image": 4}),
        ("mistral3", "ministral3", {}),
        ("mistral3", "mistral", {"tie_word_embeddings": False}),
        ("qwen3_5", "qwen35", {"tie_word_embeddings": True}),
        ("qwen3_5_moe", "qwen35moe", {"tie_word_embeddings": False}),
        ("gemma4", "gemma4", {}),
        ("gemma4", "gemma4moe", {}),
    ],
)
@pytest.mark.parametrize("as_held", [False, True])
def test_the_file_is_the_text_model_and_the_rest_is_named(
    kind, name, settings, as_held, tmp_path, caplog
):
    model = wrapped(kind, name, tmp_path, **settings)
    if as_held:  # under model.language_model, and not under language_model.model
        scalars = {name: x for name, x in model.named_buffers() if name.endswith("layer_scalar")}
        save_file(dict(model.named_parameters()) | scalars, tmp_path / "model.safetensors")
    caplog.clear()
    (path,) = convert(tmp_path, tmp_path / "model.gguf")
    (notice,) = [line for line in caplog.messages if "leaving out" in line]
    assert all(name in notice for name, _ in model.model.named_children() if "language" not in name)
    assert mean_kl(transformers_logits(model, IDS), file_logits(path, IDS)) <= MOST_KL
    assert verify(path, tmp_path, context=16).passed


def test_gemma_4s_12b_and_the_tokens_that_it_never_writes(tmp_path):
    text = tiny(
        "gemma4moe", architectures=["Gemma4UnifiedForCausalLM"], model_type="gemma4_unified_text"
    )
    sight = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}
    config = transformers.AutoConfig.for_model(
        "gemma4_unified", text_config=dict(text.config), vision_config=sight
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    model.model.language_model.load_state_dict(text.model.model.state_dict())
    wanted = transformers_logits(model.eval(), IDS)
    model.generation_config.suppress_tokens = [int(wanted[-1].argmax())]
    model.save_pretrained(text.copy(tmp_path))
    (path,) = convert(tmp_path, tmp_path / "model.gguf")
    assert mean_kl(wanted, file_logits(path, IDS)) <= MOST_KL
    theirs = int(model.generate(torch.tensor([IDS]), max_new_tokens=1)[0, -1])
    assert (
        ggufsmith.load(path).generate(IDS, max_tokens=1).tokens[0] == theirs != wanted[-1].argmax()
    )


def test_a_head_of_its_own_needs_no_word_in_the_config(tmp_path, caplog):
    """Mistral Small's says nothing, which would tie the two."""
    model = wrapped("mistral3", "mistral", tmp_path, tie_word_embeddings=False)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (path,) = convert(tmp_path, tmp_path / "model.gguf")
    assert "ties the head" not in caplog.text
    assert mean_kl(transformers_logits(model, IDS), file_logits(path, IDS)) <= MOST_KL


@pytest.mark.parametrize(
    ("kind", "name", "targets"),
    [
        ("gemma3", "gemma3", ["q_proj", "down_proj"]),
        ("gemma3", "gemma3", r".*language_model.*\.v_proj"),
        ("qwen3_5", "qwen35", "all-linear"),
        ("gemma4", "gemma4", r".*language_model.*(_proj|_gate|_projection)"),
    ],
)
def test_an_adapter_of_the_whole_wrapper_is_merged(kind, name, targets, tmp_path):
    import peft

    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = wrapped(kind, name, base, mm_tokens_per_image=4, tie_word_embeddings=True)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights="gaussian")
    model = peft.get_peft_model(model, lora).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.02)
    model.save_pretrained(adapter)
    (path,) = convert(base, tmp_path / "model.gguf", lora=adapter)
    assert mean_kl(transformers_logits(model, IDS), file_logits(path, IDS)) <= MOST_KL
    assert verify(path, base, lora=adapter, context=16).passed
