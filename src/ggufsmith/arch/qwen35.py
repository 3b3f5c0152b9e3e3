"""Qwen3.5: three layers of four are gated delta nets, and the fourth has gated attention. The form
with experts has a shared one beside them."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import MOST_LAYERS, Flags, PerLayer, key
from ggufsmith.arch.settings import usual_fields
from ggufsmith.arch.transforms import plus_one
from ggufsmith.container import Weights, scalar

_KINDS = {"linear_attention": True, "full_attention": False}  # whether each is recurrent


def _all_but_every(interval: int, layers: int) -> Flags:
    return tuple((i + 1) % interval != 0 for i in range(layers))


class Qwen35(Architecture):
    name = "qwen35"
    checkpoint_classes = ("Qwen3_5ForCausalLM", "Qwen3_5TextModel")
    model_types = ("qwen3_5_text",)
    tokenizer_class = "Qwen3_5"
    config_defaults = {
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    }
    is_hybrid = True

    rope: p.SectionedRotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    delta: p.DeltaHeads
    interval: int = key("full_attention_interval", absent=4)
    recurrent: Flags = key(
        "attention.recurrent_layers", absent=lambda a: _all_but_every(a.interval, a.layers)
    )
    draft_layers: int = 0  # which a file may hold after the others, to guess tokens ahead

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**cls._fields(config))

    @staticmethod
    def _fields(config: Config) -> dict[str, Any]:
        config.require("hidden_act", ["silu", "swish"])
        config.require("attention_bias", [False])
        fields = usual_fields(config, p.SectionedRotation)
        interval = config.not_null("full_attention_interval", int, 4)
        recurrent = _all_but_every(interval, fields["layers"])
        if (kinds := config.typed("layer_types", [str])) is not None:
            if len(kinds) < fields["layers"] or set(kinds) - _KINDS.keys():
                raise config.unsupported("this layer_types", f"{' or '.join(_KINDS)} in each layer")
            recurrent = tuple(_KINDS[kind] for kind in kinds[: fields["layers"]])
            interval = [*recurrent, False].index(False) + 1  # all that an older llama.cpp reads
        delta = p.DeltaHeads.from_config(config)
        return fields | {"delta": delta, "interval": interval, "recurrent": recurrent}

    @classmethod
    def read_keys(cls, prefix: str, weights: Weights, **outer: Any) -> Self:
        """The draft layers count among a file's, in `block_count` and in each list."""
        metadata, count = dict(weights.metadata), f"{prefix}.block_count"
        drafts = scalar(weights, f"{prefix}.nextn_predict_layers", int) or 0
        if 0 < drafts < (total := scalar(weights, count, int) or 0) <= MOST_LAYERS:
            metadata |= {count: total - drafts, f"{prefix}.nextn_predict_layers": 0}
            for name in (f"{prefix}.attention.recurrent_layers", f"{prefix}.feed_forward_length"):
                if isinstance(values := metadata.get(name), np.ndarray):
                    metadata[name] = values[:-drafts]
        self = super().read_keys(prefix, replace(weights, metadata=metadata), **outer)
        return replace(self, draft_layers=drafts)

    def passes_over(self, name: str) -> bool:
        drafts = tuple(f"blk.{self.layers + i}." for i in range(self.draft_layers))
        return name.startswith(drafts) or super().passes_over(name)

    def parts(self) -> Part:
        d = self.width
        norm = partial(p.RmsNorm, width=d, epsilon=self.epsilon, transform=plus_one)
        q, k = (norm(f"attn_{x}_norm", f"self_attn.{x}_norm", width=self.head_width) for x in "qk")
        attention = p.SelfAttention(
            self.sizes(), bias="never", qk_norms=(q, k), rotation=self.rope, gated=True
        )

        def layer(is_recurrent: bool) -> list[Part]:
            mixer = p.DeltaNet(self.delta, d, self.epsilon) if is_recurrent else attention
            return [
                p.Residual([norm("attn_norm", "input_layernorm"), mixer]),
                p.Residual([norm("post_attention_norm", "post_attention_layernorm"), self._ffn()]),
            ]

        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", d)],
            layers=list(map(layer, self.recurrent)),
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", d, self.tied)],
        )

    def _ffn(self) -> Part:
        return p.FeedForward(self.sizes(), "silu", bias="never")


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    checkpoint_classes = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel")
    model_types = ("qwen3_5_moe_text",)
    config_defaults = Qwen35.config_defaults | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    has_experts = True

    ffn_widths: PerLayer = key("expert_shared_feed_forward_length")
    mixture: p.Mixture
    expert_width: int = key("expert_feed_forward_length")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        shared = config.not_null("shared_expert_intermediate_size", int, 512)
        fields = cls._fields(Config(config.source, {**config.values, "intermediate_size": shared}))
        return cls(
            **fields,
            mixture=p.Mixture.from_config(config, "num_experts"),
            expert_width=config.not_null("moe_intermediate_size", int, 512),
        )

    def _ffn(self) -> Part:
        routed = p.RoutedExperts(self.mixture, self.width, self.expert_width)
        return p.Sum(routed, p.SharedExpert(self.sizes()))
