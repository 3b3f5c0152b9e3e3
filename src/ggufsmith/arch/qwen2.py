"""Qwen1.5, Qwen2 and Qwen2.5: a Llama with biases on Q, K and V."""

from collections.abc import Collection
from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import require_full_attention, usual_fields


class Qwen2(Architecture):
    name = "qwen2"
    checkpoint_classes = ("Qwen2ForCausalLM",)
    model_types = ("qwen2",)
    tokenizer_class = "Qwen2"
    config_defaults = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        require_full_attention(config)
        return cls(**usual_fields(config))

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        attention = p.SelfAttention(self.sizes(), bias=True, output_bias=False, rotation=self.rope)
        ffn = p.FeedForward(self.sizes(), "silu")
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
        ]
        head = p.Head("lm_head", self.width, self.tied, bias=False)
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), head],
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return self.wide_heads()
