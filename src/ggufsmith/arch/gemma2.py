"""Gemma 2: four norms a layer, capped scores and logits, and a window in every other layer."""

from collections.abc import Collection
from functools import partial
from typing import Self

import numpy as np

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.windows import SIZE
from ggufsmith.arch.settings import usual_fields
from ggufsmith.arch.transforms import plus_one, scale_outputs
from ggufsmith.container import Tensor

# llama.cpp always caps, so this stands for no cap: it moves a score of 50 by 4e-5.
NO_CAP = 32768.0
_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class Gemma2Windows(p.AlternatingWindows):
    size: int = key(SIZE, absent=4096, expected=True)


class Gemma2(Architecture):
    name = "gemma2"
    checkpoint_classes = ("Gemma2ForCausalLM",)
    model_types = ("gemma2",)
    tokenizer_class = "Gemma"
    folded = {"query_scalar": "attn_q."}
    config_defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    attention_cap: float = key("attn_logit_softcapping", absent=50.0, expected=True)
    logit_cap: float = key("final_logit_softcapping", absent=30.0, expected=True)
    windows: Gemma2Windows
    gelu: p.Gelu
    # The checkpoint's: its scores are divided by the root of this. None: as llama.cpp takes it.
    query_scalar: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        scalar = 1 if self.query_scalar is None else self.query_scalar
        if min(self.attention_cap, self.logit_cap, self.windows.size, scalar) < 1e-3:
            raise ValueError("a softcap, the sliding window or query_pre_attn_scalar is 0")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("attention_bias", [False])
        config.require("use_bidirectional_attention", [False])
        fields = usual_fields(config)
        return cls(
            **fields,
            attention_cap=config.get("attn_logit_softcapping", float, NO_CAP),
            logit_cap=config.get("final_logit_softcapping", float, NO_CAP),
            windows=Gemma2Windows.from_config(config, fields["layers"], fields["context"]),
            gelu=p.Gelu.from_config(config, "hidden_activation"),
            query_scalar=config.get("query_pre_attn_scalar", float),
        )

    def parts(self) -> Part:
        d = self.width
        norm = partial(p.RmsNorm, width=d, epsilon=self.epsilon, transform=plus_one)
        # No key holds the query scale: llama.cpp takes a model of 46 layers for the 27b.
        stock_scalar = d // self.heads[0] if self.layers == 46 else self.head_width

        def rescaled(q: Tensor) -> Tensor:
            factor = (stock_scalar / (self.query_scalar or stock_scalar)) ** 0.5
            return scale_outputs(q, np.full(q.shape[0], factor, np.float32))

        def layer(i: int) -> list[Part]:
            attention = p.SelfAttention(
                self.sizes(),
                transforms={"attn_q": rescaled},
                output_bias="never",
                rotation=self.rope,
                scale=stock_scalar**-0.5,
                softcap=_cap(self.attention_cap),
                window=self.windows.of(i),
            )
            ffn = p.FeedForward(self.sizes(), self.gelu.function, bias="never")
            first, second, third, fourth = (norm(*names) for names in _NORMS.items())
            return [p.Residual([first, attention, second]), p.Residual([third, ffn, fourth])]

        head = p.Head("lm_head", d, self.tied, softcap=_cap(self.logit_cap))
        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", d), p.Scaled(d**0.5)],
            layers=[layer(i) for i in range(self.layers)],
            head=[norm("output_norm", "model.norm"), head],
            first=list(_NORMS),
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        untied = "its gemma2 has no untied head" if "output.weight" in tensors else None
        return self.windows.obstacle(self) or untied


def _cap(stored: float) -> float | None:
    return None if stored >= NO_CAP else stored
