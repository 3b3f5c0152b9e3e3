"""Gemma 2: four norms a layer, capped scores and logits, and a window in every other layer."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import GELUS, Config
from ggufsmith.arch.keys import MOST_LAYERS, key
from ggufsmith.arch.settings import sliding_layers, usual_fields
from ggufsmith.arch.transforms import plus_one, scale_outputs
from ggufsmith.container import Tensor, Weights, scalar

# llama.cpp always caps, so this stands for no cap: it moves a score of 50 by 4e-5.
NO_CAP = 32768.0
_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class Gemma2(Architecture):
    name = "gemma2"
    checkpoint_classes = ("Gemma2ForCausalLM",)
    model_types = ("gemma2",)
    tokenizer_class = "Gemma"
    config_defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    attention_cap: float = key("attn_logit_softcapping", absent=50.0, expected=True)
    logit_cap: float = key("final_logit_softcapping", absent=30.0, expected=True)
    window: int = key("attention.sliding_window", absent=4096, expected=True)
    # The last layer of every `period` sees the whole text, and the others slide. With 0, all do.
    period: int = key("attention.sliding_window_pattern", absent=2)
    window_rope_base: float | None = key("rope.freq_base_swa", absent=None)
    query_scalar: float = 256  # the checkpoint's: its scores are divided by the root of this

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.attention_cap, self.logit_cap, self.window, self.query_scalar) < 1e-3:
            raise ValueError("a softcap, the sliding window or query_pre_attn_scalar is 0")
        if self.window_rope_base not in (None, self.rope.base):
            raise ValueError("a rope.freq_base_swa of its own is not implemented")

    @classmethod
    def read_keys(cls, prefix: str, weights: Weights, **outer: Any) -> Self:
        """llama.cpp also takes a flag for each layer as the pattern, and heads of another width
        for the layers that slide."""
        name, metadata = f"{prefix}.attention.sliding_window_pattern", weights.metadata
        if isinstance(flags := metadata.get(name), np.ndarray):
            layers = min(scalar(weights, f"{prefix}.block_count", int) or 0, MOST_LAYERS)
            if (period := _period(list(flags[:layers] != 0))) is None or len(flags) < layers:
                raise ValueError(f"an irregular {name} is not implemented")
            weights = replace(weights, metadata=metadata | {name: period})
        self = super().read_keys(prefix, weights, **outer)
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            if scalar(weights, f"{prefix}.{name}_swa", int) not in (None, self.head_width):
                raise ValueError(f"a {prefix}.{name}_swa of its own is not implemented")
        return self

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_activation", GELUS)
        config.require("attention_bias", [False])
        config.require("use_bidirectional_attention", [False])
        fields = usual_fields(config)
        window = config.get("sliding_window", int, fields["context"])
        slides = sliding_layers(config, fields["layers"], lambda i: _slides(i, 2))
        if (period := _period(slides)) is None:
            raise config.unsupported(
                "an irregular layer_types", "full attention in every n-th layer"
            )
        if period == 1:  # llama.cpp needs a layer to slide
            period, window = 2, fields["context"]
        return cls(
            **fields,
            attention_cap=config.get("attn_logit_softcapping", float, NO_CAP),
            logit_cap=config.get("final_logit_softcapping", float, NO_CAP),
            window=window,
            period=period,
            query_scalar=config.get("query_pre_attn_scalar", float),
        )

    def parts(self) -> Part:
        d = self.width
        norm = partial(p.RmsNorm, width=d, epsilon=self.epsilon, transform=plus_one)
        # No key holds the query scale: llama.cpp takes a model of 46 layers for the 27b.
        stock_scalar = d // self.heads[0] if self.layers == 46 else self.head_width

        def rescaled(q: Tensor) -> Tensor:
            factor = (stock_scalar / self.query_scalar) ** 0.5
            return scale_outputs(q, np.full(q.shape[0], factor, np.float32))

        def layer(i: int) -> list[Part]:
            attention = p.SelfAttention(
                self.sizes(),
                transforms={"attn_q": rescaled},
                output_bias="never",
                rotation=self.rope,
                scale=stock_scalar**-0.5,
                softcap=_cap(self.attention_cap),
                window=self.window if _slides(i, self.period) else None,
            )
            ffn = p.FeedForward(self.sizes(), "gelu", bias="never")
            first, second, third, fourth = (norm(*names) for names in _NORMS.items())
            return [p.Residual([first, attention, second]), p.Residual([third, ffn, fourth])]

        head = p.Head("lm_head", d, self.tied, softcap=_cap(self.logit_cap))
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", d), p.Scaled(d**0.5)],
            layers=[layer(i) for i in range(self.layers)],
            head=[norm("output_norm", "model.norm"), head],
            first=list(_NORMS),
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        if not 2 <= self.period <= self.layers:
            return "its gemma2 needs both sliding and full layers"
        return "its gemma2 has no untied head" if "output.weight" in tensors else None


def _cap(stored: float) -> float | None:
    return None if stored >= NO_CAP else stored


def _slides(layer: int, period: int) -> bool:
    return period == 0 or layer % period < period - 1


def _period(slides: list[bool]) -> int | None:
    periods = (2, *range(len(slides) + 1))
    return next((n for n in periods if all(_slides(i, n) == s for i, s in enumerate(slides))), None)
