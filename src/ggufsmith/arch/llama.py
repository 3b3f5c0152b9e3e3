"""Llama 2 of every size, and the models built like it, such as SmolLM2."""

from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import usual_fields


class Llama(Architecture):
    name = "llama"
    checkpoint_classes = ("LlamaForCausalLM", "LLaMAForCausalLM")
    model_types = ("llama",)

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    attention_bias: bool = False
    ffn_bias: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        return cls(
            **usual_fields(config),
            attention_bias=config.get("attention_bias", bool, False),
            ffn_bias=config.get("mlp_bias", bool, False),
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        attention = p.SelfAttention(
            self.sizes(), bias=self.attention_bias, rotation=self.rope, interleaved=True
        )
        ffn = p.FeedForward(self.sizes(), "silu", bias=self.ffn_bias)
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
        ]
        return p.Decoder(
            embedding=[self.rope.divisors_row(), p.Embedding("model.embed_tokens", self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", self.width, self.tied)],
        )
