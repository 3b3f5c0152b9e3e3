"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: a Llama with fused projections, and perhaps LongRoPE."""

from collections.abc import Collection
from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.rotation import ORIGINAL
from ggufsmith.arch.settings import usual_fields

_ATTENTION = {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"}
_FFN = {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}


class Phi3(Architecture):
    name = "phi3"
    checkpoint_classes = ("Phi3ForCausalLM",)
    model_types = ("phi3",)
    config_defaults = {
        "max_position_embeddings": 4096,
        ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    rope: p.LongRotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    window: p.Window

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        fields = usual_fields(config, p.LongRotation)
        return cls(
            **fields, window=p.Window.from_config(config, fields["layers"], fields["context"])
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        attention = p.SelfAttention(
            self.sizes(),
            _ATTENTION,
            output_bias="never",
            rotation=self.rope,
            window=self.window.size or None,
        )
        ffn = p.FeedForward(self.sizes(), "silu", _FFN, bias="never", fused=True)
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
        ]
        return p.Decoder(
            embedding=[*self.rope.rows(), p.Embedding("model.embed_tokens", self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", self.width, self.tied)],
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return self.wide_heads()
