"""Mixtral: a Mistral with experts. Its files are named llama, as llama.cpp has it."""

from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import usual_fields


class Mixtral(Architecture):
    name = "llama"
    checkpoint_classes = ("MixtralForCausalLM",)
    model_types = ("mixtral",)
    config_defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": None,
    }
    config_aliases = {"num_experts": "num_local_experts"}
    has_experts = True

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    mixture: p.Mixture
    window: p.Window

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        fields = usual_fields(config)
        window = p.Window.from_config(config, fields["layers"], fields["context"])
        return cls(**fields, mixture=p.Mixture.from_config(config), window=window)

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        attention = p.SelfAttention(
            self.sizes(), rotation=self.rope, interleaved=True, window=self.window.size or None
        )
        ffn = p.RoutedExperts(self.mixture, self.width, self.ffn_widths[0])
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
        ]
        return p.Decoder(
            embedding=[self.rope.divisors_row(), p.Embedding("model.embed_tokens", self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", self.width, self.tied)],
        )
