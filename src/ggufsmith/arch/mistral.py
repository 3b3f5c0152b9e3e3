"""Mistral: a Llama that may attend through a sliding window, as v0.1 does.

llama.cpp runs it as `llama`, which has no window. The two agree while a text fits in the window,
so that is all the context that the stock form declares.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.windows import sliding_layers, window_within
from ggufsmith.arch.settings import usual_fields


class Mistral(Architecture):
    name = "mistral"
    same_matrices_as = ("llama", "mistral")
    checkpoint_classes = ("MistralForCausalLM",)
    model_types = ("mistral",)
    config_defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    window: int | None = key("attention.sliding_window", absent=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window == 0:
            raise ValueError("the sliding window is 0")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        fields = usual_fields(config)
        window = window_within(config, fields["context"])
        # With layer_types, transformers builds its Ministral, whose layers may differ.
        slides = sliding_layers(config, fields["layers"], lambda _: True)
        if window is not None and len(set(slides)) > 1:
            raise config.unsupported("a mixed layer_types", "the window in all layers or in none")
        return cls(**fields, window=window if slides[0] else None)

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        attention = p.SelfAttention(
            self.sizes(), rotation=self.rope, interleaved=True, window=self.window
        )
        ffn = p.FeedForward(self.sizes(), "silu")
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
        ]
        return p.Decoder(
            embedding=[self.rope.divisors_row(), p.Embedding("model.embed_tokens", self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", self.width, self.tied)],
        )

    def stock_form(self) -> Architecture:
        return replace(MistralAsLlama(**vars(self)), context=self.window or self.context)

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return None if self.stands_for else "it has no mistral; convert with --layout stock"


class MistralAsLlama(Mistral):
    name = "llama"
    stands_for = "mistral"

    def stock_caveat(self) -> str | None:
        shortened = self.window and (
            f"has no sliding window for this model, so the file's context is the window's "
            f"{self.window:,} tokens; with --layout native, ggufsmith runs the whole context"
        )
        return "; and it ".join(filter(None, [shortened or None, super().stock_caveat()])) or None
