"""Multimodal models, whose config holds a text model's beside those of their other parts."""

from typing import Any

from ggufsmith.arch.config import Config

# By model_type: the class, and transformers' defaults for its text_config.
WRAPPERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"model_type": "gemma3_text", "vocab_size": 262208},
    ),
    "mistral3": ("Mistral3ForConditionalGeneration", {"model_type": "mistral"}),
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
    usual, defaults = WRAPPERS[wrapper]
    classes = config.typed("architectures", (str, [(str, None)])) or []
    own = {name: config.values[name] for name in _OUTER if config.values.get(name) is not None}
    own |= {
        "architectures": None if classes in (usual, [usual]) else classes,
        "tie_word_embeddings": config.get("tie_word_embeddings", bool, True),
        "final_logit_softcapping": None,  # the wrapper has a head of its own, which caps nothing
        WRAPPED_IN: wrapper,
    }
    return Config(config.source, {**defaults, **text, **own})
