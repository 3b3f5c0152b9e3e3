"""OLMo 2 and 3: norms after each branch, and over the whole of Q and of K. In OLMo 3, three
layers of four slide, and rope scaling reaches only the others."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.rotation import for_layers
from ggufsmith.arch.parts.windows import FULL, SLIDING
from ggufsmith.arch.settings import usual_fields

_BASE = 500000.0  # OLMo 3's


class OlmoWindows(p.Windows):
    usual_period = 4


class Olmo2(Architecture):
    name = "olmo2"
    checkpoint_classes = ("Olmo2ForCausalLM",)
    model_types = ("olmo2",)
    config_defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5}

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    windows: OlmoWindows

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        config.require("attention_bias", [False])
        return cls(**usual_fields(config), windows=OlmoWindows())

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        q = norm("attn_q_norm", "self_attn.q_norm", width=self.heads[0] * self.head_width)
        k = norm("attn_k_norm", "self_attn.k_norm", width=self.kv_heads[0] * self.head_width)
        unscaled = p.Rotation(width=self.rope.width, base=self.rope.base)
        ffn = p.FeedForward(self.sizes(), "silu", bias="never")

        def layer(i: int) -> list[Part]:
            window = self.windows.of(i)
            rope = unscaled if window else self.rope
            attention = p.SelfAttention(
                self.sizes(), output_bias="never", qk_norms=(q, k), rotation=rope, window=window
            )
            return [
                p.Residual([attention, norm("post_attention_norm", "post_attention_layernorm")]),
                p.Residual([ffn, norm("post_ffw_norm", "post_feedforward_layernorm")]),
            ]

        head = p.Head("model.embed_tokens" if self.tied else "lm_head", self.width, tied=None)
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", self.width)],
            layers=[layer(i) for i in range(self.layers)],
            head=[norm("output_norm", "model.norm"), head],
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return self.wide_heads() or self.windows.obstacle(self)


class Olmo3(Olmo2):
    """Only its config is another; its files are OLMo 2's."""

    name = "olmo2"
    checkpoint_classes = ("Olmo3ForCausalLM",)
    model_types = ("olmo3",)
    config_defaults = {"rms_norm_eps": 1e-5, "sliding_window": 4096}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        full = super().from_config(for_layers(config, FULL, "rope_theta", _BASE))
        windows = OlmoWindows.from_config(config, full.layers, full.context)
        # transformers gives rope_theta to the full layers alone, and llama.cpp has one base.
        sliding = for_layers(config, SLIDING, None, _BASE)
        rope = p.Rotation.from_config(sliding, full.head_width, full.context)
        if windows.size and rope != p.Rotation(width=full.head_width, base=full.rope.base):
            what = "another rope_theta, or scaling, in the sliding layers' rope_parameters"
            raise config.unsupported(what, f"one base, which is {_BASE:g} unless both name another")
        return replace(full, windows=windows)
