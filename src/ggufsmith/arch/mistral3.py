"""Ministral 3: a Llama whose queries grow with each stretch of YaRN's original context.

Mistral Small 3 is a plain Mistral.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.rotation import ORIGINAL, rope_parameters, yarn_length
from ggufsmith.arch.settings import usual_fields

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class MistralRotation(p.Rotation):
    neutral_keys = {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}

    # mscale_all_dim, as other converters write it. At 1, it cancels YaRN's own lengthening.
    log_multiplier: float | None = key("rope.scaling.yarn_log_multiplier", absent=None)

    def scaled(self, kind: str, rope: Config, context: int) -> Self:
        scaled = super().scaled(kind, rope, context)
        if kind == "yarn" and math.isclose(scaled.length, 1):
            return replace(scaled, attention_factor=None, log_multiplier=1)
        return scaled

    def yarn_length(self) -> float:
        return super().yarn_length() / yarn_length(self.factor or 1, self.log_multiplier or 0)


class Mistral3(Architecture):
    name = "mistral3"
    checkpoint_classes = ("Ministral3ForCausalLM",)
    model_types = ("ministral3",)
    config_defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    rope: MistralRotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    beta: float = key("attention.temperature_scale", absent=0.0)
    window: p.Window

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        if config.values.get("rope_parameters") is None:
            config = Config(config.source, {**config.values, "rope_parameters": _USUAL_ROPE})
        fields = usual_fields(config, MistralRotation)
        rope = rope_parameters(config, fields["context"])
        if (beta := rope.optional("llama_4_scaling_beta", float)) is None:
            what = "a rope_scaling or rope_parameters without llama_4_scaling_beta"
            raise config.unsupported(what, "one in it")
        fields["rope"] = replace(fields["rope"], yarn_context=rope.get(ORIGINAL, int))
        return cls(
            **fields,
            beta=beta,
            window=p.Window.from_config(config, fields["layers"], fields["context"]),
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        attention = p.SelfAttention(
            self.sizes(),
            rotation=self.rope,
            interleaved=True,
            window=self.window.size or None,
            temperature=(self.beta, self.rope.yarn_context or self.context) if self.beta else None,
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
