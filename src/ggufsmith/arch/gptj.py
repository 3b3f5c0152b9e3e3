"""GPT-J: attention and feed-forward side by side on one norm, and a partly rotated head.

llama.cpp has no GPT-J, but its Phi-2 is the same function with the rotary pairs laid out otherwise.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ggufsmith.arch.base import Architecture
from ggufsmith.arch.config import Config
from ggufsmith.arch.gpt2 import MASK_BUFFERS, gpt_fields
from ggufsmith.arch.keys import key
from ggufsmith.arch.rotary import Rotary
from ggufsmith.arch.table import VOCABULARY, Row, filled, layer_norm, linear
from ggufsmith.arch.transforms import separate_pairs
from ggufsmith.graph.ops import Value
from ggufsmith.graph.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class GptJ(Rotary):
    name = "gptj"
    checkpoint_classes = ("GPTJForCausalLM",)
    model_types = ("gptj",)
    leftovers = MASK_BUFFERS
    interleaved: ClassVar[bool] = True  # as in the checkpoint

    epsilon: float = key("attention.layer_norm_epsilon")
    tied: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(
            **gpt_fields(config, context=2048),
            rope_width=config.get("rotary_dim", int, 64),
            tied=config.get("tie_word_embeddings", bool, False),
        )

    def table(self) -> Iterator[Row]:
        d, embedding = self.width, "transformer.wte.weight"
        yield Row("token_embd.weight", embedding, (VOCABULARY, d))
        for i in range(self.layers):
            yield from self.layer_table(i, f"blk.{i}.", f"transformer.h.{i}.")
        yield from layer_norm("output_norm", "transformer.ln_f", d)
        yield Row("output.weight", embedding if self.tied else "lm_head.weight", (VOCABULARY, d))
        yield Row("output.bias", "lm_head.bias", (VOCABULARY,))

    def layer_table(self, i: int, blk: str, hf: str) -> Iterator[Row]:
        d, ffn, (q, k, v) = self.width, self.ffn_widths[i], self.qkv_widths(i)
        pairs = None if self.interleaved else separate_pairs(self.head_width, self.rope_width)
        yield from layer_norm(blk + "attn_norm", hf + "ln_1", d)
        yield Row(blk + "attn_q.weight", hf + "attn.q_proj.weight", (q, d), pairs)
        yield Row(blk + "attn_k.weight", hf + "attn.k_proj.weight", (k, d), pairs)
        yield Row(blk + "attn_v.weight", hf + "attn.v_proj.weight", (v, d))
        yield Row(blk + "attn_output.weight", hf + "attn.out_proj.weight", (d, q))
        yield from linear(blk + "ffn_up", hf + "mlp.fc_in", (ffn, d), bias=None)
        yield from linear(blk + "ffn_down", hf + "mlp.fc_out", (d, ffn), bias=None)

    def forward(self, g: Tracer) -> Value:
        x = g.tap("embedding", g.embed("token_embd"))
        for i in range(self.layers):
            blk = f"blk.{i}."
            h = g.layer_norm(x, blk + "attn_norm", self.epsilon)
            q, k, v = (g.linear(h, blk + name) for name in ("attn_q", "attn_k", "attn_v"))
            q, k = self.rotate(g, q, k, interleaved=self.interleaved)
            x = g.add(x, g.linear(g.attention(q, k, v, self.head_width), blk + "attn_output"))
            up = g.linear(h, blk + "ffn_up")
            x = g.tap(f"blk.{i}", g.add(x, g.linear(g.activate(up, "gelu"), blk + "ffn_down")))
        return g.head(g.layer_norm(x, "output_norm", self.epsilon))

    def stock_form(self) -> Architecture:
        return GptJAsPhi2(**vars(self))

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return None if self.stands_for else "it has no gptj; convert with --layout stock"


class GptJAsPhi2(GptJ):
    name = "phi2"
    stands_for = "gptj"
    interleaved = False

    def layer_table(self, i: int, blk: str, hf: str) -> Iterator[Row]:
        yield from super().layer_table(i, blk, hf)
        yield filled(blk + "attn_output.bias", (self.width,), 0)
