"""The settings that transformers obeys for every family: in its base config, masks and cache."""

from collections.abc import Collection

from ggufsmith.arch.config import Config
from ggufsmith.arch.parts.windows import sliding_layers, window_within
from ggufsmith.errors import Error


def refuse_unimplemented(
    config: Config, per_layer_settings: Collection[str], is_causal: bool
) -> None:
    if config.values.get("configuration_files"):
        raise Error(
            "configuration_files makes transformers read another file in place of this one",
            "copy the newest of those over it, without that key",
            file=config.source,
        )
    if not is_causal:
        config.require("is_causal", [False])
    elif not config.not_null("is_causal", bool, True):
        raise config.unsupported("an is_causal that is not true", "causal attention")
    config.require("is_encoder_decoder", [False])
    config.require("kv_sharing_modes", [None])
    layers = config.section("per_layer_config")
    for layer in layers.values:
        for name, value in layers.section(layer).values.items():
            usual = config.values.get(name, [] if name == "skip" else ...)
            if value != usual and name not in per_layer_settings:
                what = f"{name:.60} for one layer, in per_layer_config,"
                raise config.unsupported(what, "the same settings in every layer")


def check_cache(config: Config, layers: int, context: int, has_window: bool) -> str | None:
    """transformers' cache drops old tokens by these settings, whatever the family's masks do.

    Returns what is left out for a family that has no window.
    """
    if all(config.values.get(name) is None for name in ("layer_types", "sliding_window")):
        if config.get("attention_chunk_size", int, context) < context:
            raise config.unsupported("attention_chunk_size", "full attention")
    elif not has_window and any(sliding_layers(config, layers, lambda _: True)):
        window = window_within(config, context)
        note = f"sliding_window = {window}, which only trims transformers' cache in this family"
        return None if window is None else note
    return None
