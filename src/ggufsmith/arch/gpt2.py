"""GPT-2: learned positions, layer norms, and matrices that its checkpoints store transposed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ggufsmith.arch.base import Architecture
from ggufsmith.arch.config import GELUS, Config
from ggufsmith.arch.keys import key, per_layer
from ggufsmith.arch.table import VOCABULARY, Row, layer_norm, linear
from ggufsmith.arch.transforms import scale_outputs, transposed
from ggufsmith.container.weights import Tensor
from ggufsmith.graph.ops import Value
from ggufsmith.graph.tracer import Tracer

MASK_BUFFERS = (".attn.bias", ".attn.masked_bias")


def gpt_fields(config: Config, context: int) -> dict[str, Any]:
    """The settings that GPT-2 and GPT-J spell alike."""
    config.require("activation_function", GELUS)
    layers, width = config.get("n_layer", int), config.get("n_embd", int)
    heads = config.get("n_head", int)
    return {
        "layers": layers,
        "context": config.get("n_positions", int, context),
        "width": width,
        "ffn_widths": per_layer(config.get("n_inner", int, 4 * width), layers),
        "heads": per_layer(heads, layers),
        "kv_heads": per_layer(heads, layers),
        "head_width": width // heads,
        "epsilon": config.get("layer_norm_epsilon", float, 1e-5),
    }


@dataclass(frozen=True, kw_only=True)
class Gpt2(Architecture):
    name = "gpt2"
    checkpoint_classes = ("GPT2LMHeadModel",)
    model_types = ("gpt2",)
    leftovers = MASK_BUFFERS

    epsilon: float = key("attention.layer_norm_epsilon")
    tied: bool = True
    # llama.cpp always divides scores by sqrt(head width) alone; Q makes up for any other rule.
    scaled_by_width: bool = True
    scaled_by_depth: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("add_cross_attention", [False])
        return cls(
            **gpt_fields(config, context=1024),
            tied=config.get("tie_word_embeddings", bool, True),
            scaled_by_width=config.get("scale_attn_weights", bool, True),
            scaled_by_depth=config.get("scale_attn_by_inverse_layer_idx", bool, False),
        )

    def table(self) -> Iterator[Row]:
        d = self.width
        yield Row("token_embd.weight", "transformer.wte.weight", (VOCABULARY, d))
        yield Row("position_embd.weight", "transformer.wpe.weight", (self.context, d))
        for i in range(self.layers):
            yield from self.layer_table(i, f"blk.{i}.", f"transformer.h.{i}.")
        yield from layer_norm("output_norm", "transformer.ln_f", d)
        yield Row("output.weight", "lm_head.weight", (VOCABULARY, d), when=not self.tied)

    def layer_table(self, i: int, blk: str, hf: str) -> Iterator[Row]:
        d, ffn, (q, k, v) = self.width, self.ffn_widths[i], self.qkv_widths(i)
        query_factor = 1 if self.scaled_by_width else self.head_width**0.5
        query_factor /= i + 1 if self.scaled_by_depth else 1

        def qkv(tensor: Tensor) -> Tensor:
            tensor = _conv1d(tensor)
            factors = np.ones(tensor.shape[0], np.float32)
            factors[:q] = query_factor
            return scale_outputs(tensor, factors)

        yield from layer_norm(blk + "attn_norm", hf + "ln_1", d)
        yield from linear(blk + "attn_qkv", hf + "attn.c_attn", (q + k + v, d), qkv, bias=None)
        yield from linear(blk + "attn_output", hf + "attn.c_proj", (d, q), _conv1d, bias=None)
        yield from layer_norm(blk + "ffn_norm", hf + "ln_2", d)
        yield from linear(blk + "ffn_up", hf + "mlp.c_fc", (ffn, d), _conv1d, bias=None)
        yield from linear(blk + "ffn_down", hf + "mlp.c_proj", (d, ffn), _conv1d, bias=None)

    def forward(self, g: Tracer) -> Value:
        x = g.tap("embedding", g.add(g.embed("token_embd"), g.embed_positions("position_embd")))
        for i in range(self.layers):
            blk = f"blk.{i}."
            qkv = g.linear(g.layer_norm(x, blk + "attn_norm", self.epsilon), blk + "attn_qkv")
            q, k, v = g.split(qkv, *self.qkv_widths(i))
            x = g.add(x, g.linear(g.attention(q, k, v, self.head_width), blk + "attn_output"))
            up = g.linear(g.layer_norm(x, blk + "ffn_norm", self.epsilon), blk + "ffn_up")
            x = g.tap(f"blk.{i}", g.add(x, g.linear(g.activate(up, "gelu"), blk + "ffn_down")))
        return g.head(g.layer_norm(x, "output_norm", self.epsilon))


def _conv1d(tensor: Tensor) -> Tensor:
    """A Conv1D's weight is [in, out]."""
    return tensor if len(tensor.shape) == 1 else transposed(tensor)
