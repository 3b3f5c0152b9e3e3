"""DeciLM: a Llama whose layers each have their own number of KV heads.

In the Nemotron-NAS form a layer also has its own feed-forward width, 0 for none. A layer with no
KV heads has one matrix in place of attention, and one with no heads at all has nothing there.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import usual_fields
from ggufsmith.arch.table import Row, filled

_FFN_MULTIPLE = 256
_KV_HEADS = "num_key_value_heads_per_layer"


class Deci(Architecture):
    name = "deci"
    checkpoint_classes = ("DeciLMForCausalLM",)
    model_types = ("deci", "deci_lm", "nemotron-nas", "nemotron_nas")
    own_code = True
    uniform = False

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    attention_bias: bool = False
    ffn_bias: bool = False
    zero_ffns: tuple[int, ...] = ()  # the layers that get a feed-forward which adds nothing

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        return cls(
            **_fields(config),
            attention_bias=config.get("attention_bias", bool, False),
            ffn_bias=config.get("mlp_bias", bool, False),
        )

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)

        def layer(i: int) -> Iterator[Part | Row]:
            sizes, d = self.sizes(i), self.width
            attention: Part = p.SelfAttention(
                sizes, bias=self.attention_bias, rotation=self.rope, interleaved=True
            )
            if not sizes.kv_heads:
                attention = p.Projection("attn_output", "self_attn.linear_attn", (d, d))
            if sizes.heads:
                yield p.Residual([norm("attn_norm", "input_layernorm"), attention])
            ffn = p.FeedForward(sizes, "silu", bias=self.ffn_bias)
            branch = p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn])
            if i in self.zero_ffns:
                yield from (filled(r.name, r.shape, 0) for r in branch.rows() if r.when is None)
            elif sizes.ffn_width:
                yield branch

        return p.Decoder(
            embedding=[self.rope.divisors_row(), p.Embedding("model.embed_tokens", self.width)],
            layers=[list(layer(i)) for i in range(self.layers)],
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", self.width, self.tied)],
        )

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


def _fields(config: Config) -> dict[str, Any]:
    """What differs from layer to layer is null or false under its usual name."""
    has_blocks = config.values.get("block_configs") is not None
    unused = {"num_key_value_heads": 1} | ({"intermediate_size": 1} if has_blocks else {})
    fields = usual_fields(Config(config.source, {**config.values, **unused}))
    if not has_blocks:
        items = config.each(_KV_HEADS, fields["layers"])
        return fields | {"kv_heads": tuple(item.get(_KV_HEADS, int) for item in items)}
    blocks = [x.section("block_configs") for x in config.each("block_configs", fields["layers"])]
    attentions = [_heads(block.section("attention"), fields["heads"][0]) for block in blocks]
    fields["heads"], fields["kv_heads"] = zip(*attentions, strict=True)
    fields["ffn_widths"] = tuple(_ffn_width(x.section("ffn"), fields["width"]) for x in blocks)
    return fields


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
    ffn.require("hidden_act", ["silu", "swish"])
    exact = int(2 * ffn.get("ffn_mult", float) * width / 3)
    return exact + -exact % _FFN_MULTIPLE
