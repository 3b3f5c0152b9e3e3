"""Granite MoE: Granite, with experts."""

from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import usual_fields


class GraniteMoe(Architecture):
    name = "granitemoe"
    checkpoint_classes = ("GraniteMoeForCausalLM",)
    model_types = ("granitemoe",)
    config_defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}
    has_experts = True

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    multipliers: p.Multipliers
    mixture: p.Mixture
    attention_bias: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        return cls(
            **usual_fields(config),
            multipliers=p.Multipliers.from_config(config),
            mixture=p.Mixture.from_config(config),
            attention_bias=config.get("attention_bias", bool, False),
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        factors = self.multipliers
        attention = p.SelfAttention(
            self.sizes(),
            bias=self.attention_bias,
            rotation=self.rope,
            interleaved=True,
            scale=factors.attention or None,
        )
        ffn = p.RoutedExperts(self.mixture, self.width, self.ffn_widths[0], router="mlp.router")
        damped = p.Scaled(factors.residual or 1)
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention, damped]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn, damped]),
        ]
        tokens = p.Embedding("model.embed_tokens", self.width)
        head = p.Head("lm_head", self.width, self.tied)
        return p.Decoder(
            embedding=[self.rope.divisors_row(), tokens, p.Scaled(factors.embedding or 1)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), head, p.Scaled(1 / factors.logits)],
        )
