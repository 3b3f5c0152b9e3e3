"""DeciLM: a Llama whose layers each have their own number of KV heads.

In the Nemotron-NAS form a layer also has its own feed-forward width, 0 for none. A layer with no
KV heads has one matrix in place of attention, and one with no heads at all has nothing there.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.config import Config
from ggufsmith.arch.llama import Llama
from ggufsmith.arch.table import Row, filled
from ggufsmith.graph.ops import Value
from ggufsmith.graph.tracer import Tracer

_FFN_MULTIPLE = 256
_KV_HEADS = "num_key_value_heads_per_layer"


@dataclass(frozen=True, kw_only=True)
class Deci(Llama):
    name = "deci"
    checkpoint_classes = ("DeciLMForCausalLM",)
    model_types = ("deci", "deci_lm", "nemotron-nas", "nemotron_nas")
    uniform = False

    zero_ffns: tuple[int, ...] = ()  # the layers that get a feed-forward which adds nothing

    @classmethod
    def from_config(cls, config: Config) -> Self:
        layers = config.get("num_hidden_layers", int)
        if config.values.get("block_configs") is None:
            kv_heads = tuple(item.get(_KV_HEADS, int) for item in config.each(_KV_HEADS, layers))
            llama = super().from_config(_with_one(config, "num_key_value_heads"))
            return replace(llama, kv_heads=kv_heads)
        llama = super().from_config(_with_one(config, "num_key_value_heads", "intermediate_size"))
        blocks = [item.section("block_configs") for item in config.each("block_configs", layers)]
        attentions = [_heads(block.section("attention"), llama.heads[0]) for block in blocks]
        heads, kv_heads = zip(*attentions, strict=True)
        ffn_widths = tuple(_ffn_width(block.section("ffn"), llama.width) for block in blocks)
        return replace(llama, heads=heads, kv_heads=kv_heads, ffn_widths=ffn_widths)

    def attention_table(self, i: int, blk: str, hf: str) -> Iterator[Row]:
        d = self.width
        if self.kv_heads[i]:
            yield from super().attention_table(i, blk, hf)
        elif self.heads[i]:
            yield Row(blk + "attn_norm.weight", hf + "input_layernorm.weight", (d,))
            yield Row(blk + "attn_output.weight", hf + "self_attn.linear_attn.weight", (d, d))

    def ffn_table(self, i: int, blk: str, hf: str) -> Iterator[Row]:
        rows = super().ffn_table(i, blk, hf)
        if i in self.zero_ffns:
            yield from (filled(row.name, row.shape, 0) for row in rows if row.when is None)
        elif self.ffn_widths[i]:
            yield from rows

    def attend(self, g: Tracer, x: Value, blk: str, window: int | None = None) -> Value:
        if g.has(blk + "attn_q"):
            return super().attend(g, x, blk, window)
        if g.has(blk + "attn_output"):
            h = g.rms_norm(x, blk + "attn_norm", self.epsilon)
            return g.add(x, g.linear(h, blk + "attn_output"))
        return x

    def feed_forward(self, g: Tracer, x: Value, blk: str) -> Value:
        return super().feed_forward(g, x, blk) if g.has(blk + "ffn_up") else x

    def stock_form(self) -> Self:
        mistaken = self._mistaken_by_stock()
        widths = (_FFN_MULTIPLE if i in mistaken else w for i, w in enumerate(self.ffn_widths))
        return replace(self, ffn_widths=tuple(widths), zero_ffns=mistaken)

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        if not self.heads[0]:
            return "it takes the head size from layer 0, which has no attention here"
        if mistaken := self._mistaken_by_stock():
            return f"it needs a feed-forward in layer {mistaken[0]}; convert with --layout stock"
        return None

    def _mistaken_by_stock(self) -> tuple[int, ...]:
        """Without a feed-forward, llama.cpp skips a layer's attention too, and in the last layer
        its choice of output rows."""
        bare = (i for i, width in enumerate(self.ffn_widths) if not width)
        return tuple(i for i in bare if self.heads[i] or i == self.layers - 1)


def _with_one(config: Config, *names: str) -> Config:
    """These settings are null or false in a DeciLM's config, and get replaced layer by layer."""
    return Config(config.source, {**config.values, **dict.fromkeys(names, 1)})


def _heads(attention: Config, heads: int) -> tuple[int, int]:
    """A block's heads and KV heads."""
    if attention.get("no_op", bool, False):
        return 0, 0
    if attention.get("replace_with_linear", bool, False):
        return heads, 0
    for name in ("window_length", "num_sink_tokens", "sparsify"):
        attention.require(name, [None])
    group = attention.get("n_heads_in_group", int)
    if heads % group:
        raise ValueError(f"{heads} heads make no groups of {group}")
    return heads, heads // group


def _ffn_width(ffn: Config, width: int) -> int:
    if ffn.get("no_op", bool, False):
        return 0
    ffn.require("replace_with_linear", [False])
    ffn.require("sparsify", [None])
    exact = int(2 * ffn.get("ffn_mult", float) * width / 3)
    return exact + -exact % _FFN_MULTIPLE
