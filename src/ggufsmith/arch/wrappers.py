"""Multimodal models, whose config holds a text model's beside those of their other parts."""

from typing import Any, NamedTuple

from ggufsmith.arch.config import Config


class Wrapper(NamedTuple):
    checkpoint_class: str
    defaults: dict[str, Any]  # transformers', for its text_config
    ties: bool = True  # where its config does not say; otherwise, the text model's says
    caps_logits: bool = True  # the wrapper has a head of its own, which may cap nothing


# By model_type.
WRAPPERS = {
    "gemma3": Wrapper(
        "Gemma3ForConditionalGeneration",
        {"model_type": "gemma3_text", "vocab_size": 262208},
        caps_logits=False,
    ),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", {"model_type": "gemma4_text"}),
    "gemma4_unified": Wrapper(
        "Gemma4UnifiedForConditionalGeneration", {"model_type": "gemma4_unified_text"}
    ),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", {"model_type": "mistral"}),
    "qwen3_5": Wrapper(
        "Qwen3_5ForConditionalGeneration", {"model_type": "qwen3_5_text"}, ties=False
    ),
    "qwen3_5_moe": Wrapper(
        "Qwen3_5MoeForConditionalGeneration", {"model_type": "qwen3_5_moe_text"}, ties=False
    ),
}
# These are the wrapper's to say.
_OUTER = (
    *("quantization_config", "dtype", "torch_dtype", "tokenizer_class", "auto_map"),
    *("bos_token_id", "eos_token_id", "configuration_files"),
)
WRAPPED_IN = "wrapped_in"  # our own setting: the wrapper's model_type


def text_config(config: Config) -> Config:
    """The text model's, as it runs inside the wrapper; any other config as it is."""
    wrapper = config.optional("model_type", str)
    if wrapper not in WRAPPERS or not (text := config.section("text_config").values):
        return config
    usual, defaults, ties, caps_logits = WRAPPERS[wrapper]
    ties = ties or config.section("text_config").get("tie_word_embeddings", bool, False)
    classes = config.typed("architectures", (str, [(str, None)])) or []
    own = {name: config.values[name] for name in _OUTER if config.values.get(name) is not None}
    own |= {
        "architectures": None if classes in (usual, [usual]) else classes,
        "tie_word_embeddings": config.get("tie_word_embeddings", bool, ties),
        WRAPPED_IN: wrapper,
    }
    own |= {} if caps_logits else {"final_logit_softcapping": None}
    return Config(config.source, {**defaults, **text, **own})
