"""Readers of the settings that many families' configs spell alike."""

from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import per_layer
from ggufsmith.arch.parts import Rotation
from ggufsmith.arch.parts.windows import sliding_layers, window_within

# The usual names of the sizes, for the families whose configs call them as GPT-2's does.
SHORT_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def usual_fields(config: Config, rotation: type[Rotation] = Rotation) -> dict[str, Any]:
    """The sizes, `tied`, `rope` and the RMS norms' `epsilon`, under transformers' usual names."""
    layers, width = config.get("num_hidden_layers", int), config.get("hidden_size", int)
    heads = config.get("num_attention_heads", int)
    head_width = config.get("head_dim", int, width // heads)
    context = config.not_null("max_position_embeddings", int, 2048)
    return plain_sizes(layers, context, width, config.get("intermediate_size", int), heads) | {
        "kv_heads": per_layer(config.get("num_key_value_heads", int, heads), layers),
        "head_width": head_width,
        "tied": config.get("tie_word_embeddings", bool, False),
        "rope": rotation.from_config(config, head_width, context),
        "epsilon": config.not_null("rms_norm_eps", float, 1e-6),
    }


def plain_sizes(layers: int, context: int, width: int, ffn: int, heads: int) -> dict[str, Any]:
    """Of a model whose heads share the width out, and have keys of their own."""
    counts = {"ffn_widths": ffn, "heads": heads, "kv_heads": heads}
    sizes = {"layers": layers, "context": context, "width": width, "head_width": width // heads}
    return sizes | {name: per_layer(count, layers) for name, count in counts.items()}


def require_full_attention(config: Config) -> None:
    """Qwen's published configs name a window, and leave it switched off or give it no layer."""
    layers = len(per_layer(0, config.get("num_hidden_layers", int)))
    switched_on = config.get("use_sliding_window", bool, False)
    first = config.get("max_window_layers", int, 28)
    slides = any(sliding_layers(config, layers, lambda i: switched_on and i >= first))
    if slides and window_within(config, config.get("max_position_embeddings", int)) is not None:
        cause = "use_sliding_window" if config.values.get("layer_types") is None else "layer_types"
        raise config.unsupported(f"the sliding_window that {cause} asks for", "full attention")
