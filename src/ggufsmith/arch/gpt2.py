"""GPT-2: learned positions, layer norms, and matrices that its checkpoints store transposed."""

from functools import partial
from typing import Self

import numpy as np

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import SHORT_NAMES, plain_sizes
from ggufsmith.arch.table import Transform
from ggufsmith.arch.transforms import scale_outputs, transposed
from ggufsmith.container import Tensor

_ATTENTION = {"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
_FFN = {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}


class Gpt2(Architecture):
    name = "gpt2"
    checkpoint_classes = ("GPT2LMHeadModel",)
    model_types = ("gpt2",)
    tokenizer_class = "GPT2"
    leftovers = (".attn.bias", ".attn.masked_bias")
    config_aliases = SHORT_NAMES
    folded = dict.fromkeys(("scaled_by_width", "scaled_by_depth"), "attn_qkv")

    epsilon: float = key("attention.layer_norm_epsilon")
    gelu: p.Gelu
    # llama.cpp always divides scores by sqrt(head width) alone; Q makes up for any other rule.
    scaled_by_width: bool = True
    scaled_by_depth: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("add_cross_attention", [False])
        config.require("pruned_heads", [{}])
        layers, width = config.get("n_layer", int), config.get("n_embd", int)
        context, ffn = config.get("n_positions", int, 1024), config.get("n_inner", int, 4 * width)
        return cls(
            **plain_sizes(layers, context, width, ffn, config.get("n_head", int)),
            epsilon=config.not_null("layer_norm_epsilon", float, 1e-5),
            gelu=p.Gelu.from_config(config, "activation_function"),
            tied=config.get("tie_word_embeddings", bool, True),
            scaled_by_width=config.not_null("scale_attn_weights", bool, True),
            scaled_by_depth=config.get("scale_attn_by_inverse_layer_idx", bool, False),
        )

    def parts(self) -> Part:
        d, sizes = self.width, self.sizes()
        norm = partial(p.LayerNorm, width=d, epsilon=self.epsilon)
        conv1d = dict.fromkeys(_FFN, _conv1d)
        ffn = p.FeedForward(sizes, self.gelu.function, _FFN, conv1d, bias="always")

        def layer(i: int) -> list[Part]:
            qkv: Transform = partial(self._qkv, i)
            transforms = {"attn_qkv": qkv, "attn_output": _conv1d}
            attention = p.SelfAttention(sizes, _ATTENTION, transforms, bias="always")
            return [
                p.Residual([norm("attn_norm", "ln_1"), attention]),
                p.Residual([norm("ffn_norm", "ln_2"), ffn]),
            ]

        positions = p.Positions("transformer.wpe", (self.context, d))
        head = p.Head("lm_head", d, self.tied, bias=False)
        return p.Decoder(
            embedding=[p.Embedding("transformer.wte", d), positions],
            layers=[layer(i) for i in range(self.layers)],
            head=[norm("output_norm", "transformer.ln_f"), head],
            source="transformer.h",
        )

    def _qkv(self, layer: int, saved: Tensor) -> Tensor:
        query_factor = 1 if self.scaled_by_width else self.head_width**0.5
        query_factor /= layer + 1 if self.scaled_by_depth else 1
        tensor = _conv1d(saved)
        factors = np.ones(tensor.shape[0], np.float32)
        factors[: self.heads[0] * self.head_width] = query_factor
        return scale_outputs(tensor, factors)


def _conv1d(tensor: Tensor) -> Tensor:
    """A Conv1D's weight is [in, out]."""
    return tensor if len(tensor.shape) == 1 else transposed(tensor)
