"""Gemma 3: four norms a layer and one on each head of Q and K. Five layers of six slide, and
rotate by a base of their own."""

from collections.abc import Collection
from functools import partial
from typing import Self

import numpy as np

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.rotation import for_layers
from ggufsmith.arch.parts.windows import FULL, SLIDING
from ggufsmith.arch.settings import usual_fields
from ggufsmith.arch.transforms import plus_one, scale_outputs
from ggufsmith.container import Tensor

_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class Gemma3Windows(p.Windows):
    usual_period = 6


class Gemma3(Architecture):
    name = "gemma3"
    checkpoint_classes = ("Gemma3ForCausalLM",)
    model_types = ("gemma3_text",)
    tokenizer_class = "Gemma"
    folded = {"query_scalar": "attn_q_norm"}
    config_defaults = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
    }

    rope: p.Rotation  # of the full layers
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    windows: Gemma3Windows
    window_rope_base: float = key("rope.freq_base_swa", absent=10000.0)
    logit_cap: float | None = key("final_logit_softcapping", absent=None)  # 0 is none too
    gelu: p.Gelu
    # The checkpoint's: its scores are divided by the root of this. None: as llama.cpp takes it.
    query_scalar: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        scalar = 1 if self.query_scalar is None else self.query_scalar
        if min(self.window_rope_base, scalar, self.logit_cap or 1) < 1e-3:
            raise ValueError("the softcap, the windows' rope base or query_pre_attn_scalar is 0")
        if self.rope.length != 1:  # which llama.cpp would give the sliding layers too
            raise ValueError("a rope_scaling other than linear is not implemented for gemma3")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("attention_bias", [False])
        if config.not_null("use_bidirectional_attention", bool, False):
            raise config.unsupported("use_bidirectional_attention", "causal attention")
        fields = usual_fields(for_layers(config, FULL, "rope_theta", 1e6))
        layers, context, head_width = fields["layers"], fields["context"], fields["head_width"]
        sliding = for_layers(config, SLIDING, "rope_local_base_freq", 10000.0)
        rope = p.Rotation.from_config(sliding, head_width, context)
        if rope != p.Rotation(width=head_width, base=rope.base):
            raise config.unsupported("scaling in the sliding layers' rope_parameters", "none there")
        period = config.optional("sliding_window_pattern", int)
        windows = Gemma3Windows.from_config(config, layers, context, period)
        return cls(
            **fields,
            windows=windows,
            window_rope_base=rope.base,
            logit_cap=config.optional("final_logit_softcapping", float),
            gelu=p.Gelu.from_config(config, "hidden_activation"),
            query_scalar=config.get("query_pre_attn_scalar", float),
        )

    def parts(self) -> Part:
        d, head_width = self.width, self.head_width
        norm = partial(p.RmsNorm, width=d, epsilon=self.epsilon, transform=plus_one)
        # No key holds the query scale: llama.cpp takes a model of 62 layers for the 27b.
        stock_scalar = d // self.heads[0] if self.layers == 62 else head_width

        def rescaled(weight: Tensor) -> Tensor:
            factors = np.full(
                weight.shape[0],
                (stock_scalar / (self.query_scalar or stock_scalar)) ** 0.5,
                np.float32,
            )
            return scale_outputs(plus_one(weight), factors)

        q = norm("attn_q_norm", "self_attn.q_norm", width=head_width, transform=rescaled)
        k = norm("attn_k_norm", "self_attn.k_norm", width=head_width)
        sliding_rope = p.Rotation(width=head_width, base=self.window_rope_base)

        def layer(i: int) -> list[Part]:
            attention = p.SelfAttention(
                self.sizes(),
                output_bias="never",
                qk_norms=(q, k),
                rotation=sliding_rope if self.windows.of(i) else self.rope,
                scale=stock_scalar**-0.5,
                window=self.windows.of(i),
            )
            ffn = p.FeedForward(self.sizes(), self.gelu.function, bias="never")
            first, second, third, fourth = (norm(*names) for names in _NORMS.items())
            return [p.Residual([first, attention, second]), p.Residual([third, ffn, fourth])]

        head = p.Head("lm_head", d, self.tied, softcap=self.logit_cap or None)
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", d), p.Scaled(d**0.5)],
            layers=[layer(i) for i in range(self.layers)],
            head=[norm("output_norm", "model.norm"), head],
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return self.windows.obstacle(self)
