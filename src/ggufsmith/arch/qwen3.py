"""Qwen3: a Llama with a norm on each head of Q and K. With a pooling, it is Qwen3-Embedding."""

from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.embedder import POOLED_BY, POOLINGS, pooling_name
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import require_full_attention, usual_fields


class Qwen3(Architecture):
    name = "qwen3"
    checkpoint_classes = ("Qwen3ForCausalLM",)
    model_types = ("qwen3",)
    tokenizer_class = "Qwen2"
    config_defaults = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "head_dim": 128,
        "sliding_window": 4096,
    }
    can_embed = True

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    pooling_type: int | None = key("pooling_type", absent=None)

    @property
    def pooling(self) -> str | None:
        return pooling_name(self.pooling_type)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        config.require("attention_bias", [False])
        require_full_attention(config)
        return cls(
            **usual_fields(config), pooling_type=POOLINGS.get(config.get(POOLED_BY, str, ""))
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        q, k = (norm(f"attn_{x}_norm", f"self_attn.{x}_norm", width=self.head_width) for x in "qk")
        attention = p.SelfAttention(self.sizes(), qk_norms=(q, k), rotation=self.rope)
        ffn = p.FeedForward(self.sizes(), "silu")
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
        ]
        head = [] if self.pooling else [p.Head("lm_head", self.width, self.tied)]
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), *head],
        )

    def passes_over(self, name: str) -> bool:
        is_head = name in ("lm_head.weight", "output.weight")
        return super().passes_over(name) or (is_head and bool(self.pooling))
