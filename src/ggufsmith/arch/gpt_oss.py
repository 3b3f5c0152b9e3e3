"""gpt-oss: experts with biases and a clamped activation, attention with sinks, and a window in
every other layer."""

from collections.abc import Collection
from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.rotation import ORIGINAL
from ggufsmith.arch.settings import usual_fields
from ggufsmith.graph import ops

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


class GptOss(Architecture):
    name = "gpt-oss"
    checkpoint_classes = ("GptOssForCausalLM",)
    model_types = ("gpt_oss",)
    config_defaults = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
    }
    config_aliases = {"num_experts": "num_local_experts"}
    has_experts = True

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    mixture: p.Mixture
    expert_width: int = key("expert_feed_forward_length")
    windows: p.AlternatingWindows

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("attention_bias", [True])
        config.require("swiglu_limit", [ops.CLAMP])
        config.require("swiglu_alpha", [ops.CLAMPED_SLOPE])
        if config.values.get("rope_parameters") is None:
            config = Config(config.source, {**config.values, "rope_parameters": _USUAL_ROPE})
        fields = usual_fields(config)
        return cls(
            **fields,
            mixture=p.Mixture.from_config(config),
            expert_width=fields["ffn_widths"][0],
            windows=p.AlternatingWindows.from_config(config, fields["layers"], fields["context"]),
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        ffn = p.RoutedExperts(
            self.mixture,
            self.width,
            self.expert_width,
            "clamped_silu",
            "mlp.router",
            alternating=True,
        )

        def layer(i: int) -> list[Part]:
            attention = p.SelfAttention(
                self.sizes(),
                bias=True,
                output_bias="always",
                rotation=self.rope,
                window=self.windows.of(i),
                sinks="self_attn.sinks",
            )
            return [
                p.Residual([norm("attn_norm", "input_layernorm"), attention]),
                p.Residual([norm("post_attention_norm", "post_attention_layernorm"), ffn]),
            ]

        head = p.Head("model.embed_tokens" if self.tied else "lm_head", self.width, tied=None)
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", self.width)],
            layers=[layer(i) for i in range(self.layers)],
            head=[norm("output_norm", "model.norm"), head],
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return self.windows.obstacle(self)
