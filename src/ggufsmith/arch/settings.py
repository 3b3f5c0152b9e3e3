"""Readers of the settings that many families' configs spell alike."""

from collections.abc import Callable
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import per_layer
from ggufsmith.arch.parts import Rotation
from ggufsmith.errors import Error

# The usual names of the sizes, for the families whose configs call them as GPT-2's does.
SHORT_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def usual_fields(config: Config) -> dict[str, Any]:
    """The sizes, `tied`, `rope` and the RMS norms' `epsilon`, under transformers' usual names."""
    layers, width = config.get("num_hidden_layers", int), config.get("hidden_size", int)
    heads = config.get("num_attention_heads", int)
    head_width = config.get("head_dim", int, width // heads)
    context = config.not_null("max_position_embeddings", int, 2048)
    return plain_sizes(layers, context, width, config.get("intermediate_size", int), heads) | {
        "kv_heads": per_layer(config.get("num_key_value_heads", int, heads), layers),
        "head_width": head_width,
        "tied": config.get("tie_word_embeddings", bool, False),
        "rope": Rotation.from_config(config, head_width, context),
        "epsilon": config.not_null("rms_norm_eps", float, 1e-6),
    }


def plain_sizes(layers: int, context: int, width: int, ffn: int, heads: int) -> dict[str, Any]:
    """Of a model whose heads share the width out, and have keys of their own."""
    counts = {"ffn_widths": ffn, "heads": heads, "kv_heads": heads}
    sizes = {"layers": layers, "context": context, "width": width, "head_width": width // heads}
    return sizes | {name: per_layer(count, layers) for name, count in counts.items()}


def sliding_layers(config: Config, layers: int, default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer has a window. Adding or pruning layers leaves `layer_types` as it was,
    and layer i goes by its item i."""
    if (kinds := config.typed("layer_types", [str])) is None:
        return [default(i) for i in range(layers)]
    kinds = kinds[:layers]
    for kind in kinds:
        if kind not in (_FULL, _SLIDING, "attention"):  # the last is an old name of the first
            raise config.unsupported(f"{kind!r:.60} in layer_types", f"{_FULL} or {_SLIDING}")
    if _SLIDING in kinds and config.values.get("sliding_window") is None:
        raise Error(
            "layer_types has sliding layers, and sliding_window is not set",
            f"set it, or make them all {_FULL}",
            file=config.source,
        )
    if len(kinds) < layers and _SLIDING in kinds:
        raise Error(
            f"layer_types has {len(kinds)} items for {layers} layers",
            "give it one for each layer",
            file=config.source,
        )
    return [kind == _SLIDING for kind in kinds] + [False] * (layers - len(kinds))


def window_within(config: Config, context: int) -> int | None:
    """`sliding_window`, unless every text fits in it."""
    window = config.optional("sliding_window", int)
    return window if window is not None and window < context else None


def require_full_attention(config: Config) -> None:
    """Qwen's published configs name a window, and leave it switched off or give it no layer."""
    layers = len(per_layer(0, config.get("num_hidden_layers", int)))
    switched_on = config.get("use_sliding_window", bool, False)
    first = config.get("max_window_layers", int, 28)
    slides = any(sliding_layers(config, layers, lambda i: switched_on and i >= first))
    if slides and window_within(config, config.get("max_position_embeddings", int)) is not None:
        cause = "use_sliding_window" if config.values.get("layer_types") is None else "layer_types"
        raise config.unsupported(f"the sliding_window that {cause} asks for", "full attention")
