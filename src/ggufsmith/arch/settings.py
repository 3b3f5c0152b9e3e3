"""Readers of the settings that many families' configs spell alike."""

from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import per_layer
from ggufsmith.arch.parts import Rotation


def usual_fields(config: Config) -> dict[str, Any]:
    """The sizes, `tied`, `rope` and the RMS norms' `epsilon`, under transformers' usual names."""
    layers, width = config.get("num_hidden_layers", int), config.get("hidden_size", int)
    heads = config.get("num_attention_heads", int)
    head_width = config.get("head_dim", int, width // heads)
    context = config.get("max_position_embeddings", int, 2048)
    return plain_sizes(layers, context, width, config.get("intermediate_size", int), heads) | {
        "kv_heads": per_layer(config.get("num_key_value_heads", int, heads), layers),
        "head_width": head_width,
        "tied": config.get("tie_word_embeddings", bool, False),
        "rope": Rotation.from_config(config, head_width, context),
        "epsilon": config.get("rms_norm_eps", float, 1e-6),
    }


def plain_sizes(layers: int, context: int, width: int, ffn: int, heads: int) -> dict[str, Any]:
    """Of a model whose heads share the width out, and have keys of their own."""
    counts = {"ffn_widths": ffn, "heads": heads, "kv_heads": heads}
    sizes = {"layers": layers, "context": context, "width": width, "head_width": width // heads}
    return sizes | {name: per_layer(count, layers) for name, count in counts.items()}


def require_full_attention(config: Config) -> None:
    """Qwen's published configs name a window, and leave it switched off or give it no layer."""
    layers = config.get("num_hidden_layers", int)
    if config.values.get("layer_types") is not None:
        config.require("layer_types", [["full_attention"] * layers])
    elif config.get("max_window_layers", int, 28) < layers:
        config.require("use_sliding_window", [False])
