"""Qwen3-MoE: Qwen3, with experts in every layer."""

from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.windows import sliding_layers, window_within
from ggufsmith.arch.settings import usual_fields


class Qwen3Moe(Architecture):
    name = "qwen3moe"
    checkpoint_classes = ("Qwen3MoeForCausalLM",)
    model_types = ("qwen3_moe",)
    tokenizer_class = "Qwen2"
    config_defaults = {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "sliding_window": 4096,
    }
    config_aliases = {"num_local_experts": "num_experts"}
    has_experts = True

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    mixture: p.Mixture
    expert_width: int = key("expert_feed_forward_length")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        config.require("attention_bias", [False])
        config.require("decoder_sparse_step", [1])
        config.require("mlp_only_layers", [[]])
        fields = usual_fields(config)
        if window_within(config, fields["context"]) is not None:
            config.require("use_sliding_window", [False])
            if any(sliding_layers(config, fields["layers"], lambda _: False)):
                raise config.unsupported("a window in layer_types", "full attention")
        normalized = config.get("norm_topk_prob", bool, False)
        return cls(
            **fields,
            mixture=p.Mixture.from_config(config, "num_experts", normalized),
            expert_width=config.not_null("moe_intermediate_size", int, 768),
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        q, k = (norm(f"attn_{x}_norm", f"self_attn.{x}_norm", width=self.head_width) for x in "qk")
        attention = p.SelfAttention(
            self.sizes(), output_bias="never", qk_norms=(q, k), rotation=self.rope
        )
        ffn = p.RoutedExperts(self.mixture, self.width, self.expert_width)
        layer = [
            p.Residual([norm("attn_norm", "input_layernorm"), attention]),
            p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
        ]
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", self.width, self.tied)],
        )
