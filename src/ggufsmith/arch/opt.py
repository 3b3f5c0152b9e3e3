"""OPT: learned positions and ReLU. The 350m size also has its norms after each sum, and an
embedding narrower than its layers.

llama.cpp has no OPT. Its MPT has everything but ReLU, for which gelu(kx) / k stands in.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from ggufsmith.arch.base import Architecture
from ggufsmith.arch.config import GELUS, Config
from ggufsmith.arch.keys import key, per_layer
from ggufsmith.arch.table import VOCABULARY, Row, filled, layer_norm, linear
from ggufsmith.arch.transforms import amplified, product, stacked, transposed, without_first_rows
from ggufsmith.container.weights import Tensor
from ggufsmith.graph.ops import Value
from ggufsmith.graph.tracer import Tracer
from ggufsmith.quant.codec import floats

# The k above. gelu(kx) / k is within 0.17 / k of ReLU, and a GPU that sums in f16 needs kx < 65504.
RELU_GAIN = 64
_HF = "model.decoder."
_EMBEDDING = _HF + "embed_tokens.weight"


@dataclass(frozen=True, kw_only=True)
class Opt(Architecture):
    name = "opt"
    checkpoint_classes = ("OPTForCausalLM",)
    model_types = ("opt",)

    epsilon: float = key("attention.layer_norm_epsilon", absent=1e-5)
    activation: str = key("hidden_activation", absent="relu")
    norm_first: bool = key("norm_before_residual", absent=True)
    final_norm: bool = key("final_norm", absent=True)
    token_width: int = key("token_embedding_length", absent=lambda a: a.width)
    tied: bool = True
    bias: bool = True
    affine: bool = True  # the norms have weights

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation not in ("relu", "gelu") or not self.token_width:
            raise ValueError(f"{self.activation!r} is no activation, or the embedding is empty")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("activation_function", ["relu", *GELUS])
        layers, width = config.get("num_hidden_layers", int), config.get("hidden_size", int)
        heads = config.get("num_attention_heads", int)
        norm_first = config.get("do_layer_norm_before", bool, True)
        return cls(
            layers=layers,
            context=config.get("max_position_embeddings", int, 2048),
            width=width,
            ffn_widths=per_layer(config.get("ffn_dim", int), layers),
            heads=per_layer(heads, layers),
            kv_heads=per_layer(heads, layers),
            head_width=width // heads,
            activation="gelu" if config.values.get("activation_function") in GELUS else "relu",
            norm_first=norm_first,
            final_norm=norm_first and not config.get("_remove_final_layer_norm", bool, False),
            token_width=config.get("word_embed_proj_dim", int, width),
            tied=config.get("tie_word_embeddings", bool, True),
            bias=config.get("enable_bias", bool, True),
            affine=config.get("layer_norm_elementwise_affine", bool, True),
        )

    def table(self) -> Iterator[Row]:
        d, offset = self.width, without_first_rows(2)  # position p reads row p + 2
        yield from self.token_table()
        yield Row("position_embd.weight", _HF + "embed_positions.weight", (self.context, d), offset)
        for i in range(self.layers):
            blk, hf, ffn = f"blk.{i}.", f"{_HF}layers.{i}.", self.ffn_widths[i]
            out = (d, self.heads[i] * self.head_width)
            yield from self.norm_table(blk + "attn_norm", hf + "self_attn_layer_norm")
            yield from self.qkv_table(i, blk, hf + "self_attn.")
            yield from linear(blk + "attn_output", hf + "self_attn.out_proj", out, bias=self.bias)
            yield from self.norm_table(blk + "ffn_norm", hf + "final_layer_norm")
            yield from self.up_table(ffn, blk, hf)
            yield from linear(blk + "ffn_down", hf + "fc2", (d, ffn), bias=self.bias)
        if self.final_norm:
            yield from self.norm_table("output_norm", _HF + "final_layer_norm")

    def token_table(self) -> Iterator[Row]:
        d, narrow = self.width, self.token_width
        yield Row("token_embd.weight", _EMBEDDING, (VOCABULARY, narrow))
        yield Row("output.weight", "lm_head.weight", (VOCABULARY, narrow), when=not self.tied)
        if narrow != d:
            yield Row("project_in.weight", _HF + "project_in.weight", (d, narrow))
            yield Row("project_out.weight", _HF + "project_out.weight", (narrow, d))

    def norm_table(self, name: str, source: str) -> list[Row]:
        if self.affine:
            return layer_norm(name, source, self.width)
        return [
            filled(name + ".weight", (self.width,), 1),
            filled(name + ".bias", (self.width,), 0),
        ]

    def qkv_table(self, i: int, blk: str, hf: str) -> Iterator[Row]:
        for x, rows in zip("qkv", self.qkv_widths(i), strict=True):
            yield from linear(f"{blk}attn_{x}", f"{hf}{x}_proj", (rows, self.width), bias=self.bias)

    def up_table(self, ffn: int, blk: str, hf: str) -> list[Row]:
        return linear(blk + "ffn_up", hf + "fc1", (ffn, self.width), bias=self.bias)

    def forward(self, g: Tracer) -> Value:
        x = g.embed("token_embd")
        x = g.linear(x, "project_in") if g.has("project_in") else x
        x = g.tap("embedding", g.add(x, g.embed_positions("position_embd")))
        for i in range(self.layers):
            for norm, branch in (("attn_norm", self.attend), ("ffn_norm", self.feed_forward)):
                name = f"blk.{i}.{norm}"
                if self.norm_first:
                    x = g.add(x, branch(g, g.layer_norm(x, name, self.epsilon), i))
                else:
                    x = g.layer_norm(g.add(x, branch(g, x, i)), name, self.epsilon)
            g.tap(f"blk.{i}", x)
        x = g.layer_norm(x, "output_norm", self.epsilon) if self.final_norm else x
        return g.head(g.linear(x, "project_out") if g.has("project_out") else x)

    def attend(self, g: Tracer, h: Value, i: int) -> Value:
        if g.has(f"blk.{i}.attn_qkv"):
            q, k, v = g.split(g.linear(h, f"blk.{i}.attn_qkv"), *self.qkv_widths(i))
        else:
            q, k, v = (g.linear(h, f"blk.{i}.attn_{x}") for x in "qkv")
        return g.linear(g.attention(q, k, v, self.head_width), f"blk.{i}.attn_output")

    def feed_forward(self, g: Tracer, h: Value, i: int) -> Value:
        up = g.linear(h, f"blk.{i}.ffn_up")
        active = g.activate(up, "relu" if self.activation == "relu" else "gelu")
        return g.linear(g.scale(active, 1 / self.gain(g, i)), f"blk.{i}.ffn_down")

    def gain(self, g: Tracer, i: int) -> float:
        """What the file's ffn_up has been multiplied by."""
        return 1

    def stock_form(self) -> Architecture:
        return OptAsMpt(**vars(self)) if self.norm_first and self.final_norm else self

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        if not self.norm_first:
            return "none of its decoders has norms after the residual sums, as this OPT does"
        if not self.final_norm:
            return "all of its decoders end in a norm, and this OPT does not"
        return None if self.stands_for else "it has no opt; convert with --layout stock"


class OptAsMpt(Opt):
    """Q, K and V are fused, and the embedding's projections are multiplied out."""

    name = "mpt"
    stands_for = "opt"
    neutral_keys: ClassVar[Mapping[str, float]] = {
        **Opt.neutral_keys,
        "attention.max_alibi_bias": 0,
        "attention.clamp_kqv": 0,
    }

    def token_table(self) -> Iterator[Row]:
        if self.token_width == self.width:
            yield from super().token_table()
            return

        def project_in(embedding: Tensor, projection: Tensor) -> Tensor:
            return product(embedding, transposed(projection))

        shape, head = (VOCABULARY, self.width), _EMBEDDING if self.tied else "lm_head.weight"
        yield Row("token_embd.weight", (_EMBEDDING, _HF + "project_in.weight"), shape, project_in)
        yield Row("output.weight", (head, _HF + "project_out.weight"), shape, product)

    def qkv_table(self, i: int, blk: str, hf: str) -> Iterator[Row]:
        rows = sum(self.qkv_widths(i))
        weights, biases = (tuple(f"{hf}{x}_proj.{p}" for x in "qkv") for p in ("weight", "bias"))
        yield Row(blk + "attn_qkv.weight", weights, (rows, self.width), stacked)
        yield Row(blk + "attn_qkv.bias", biases, (rows,), stacked, when=self.bias)

    def up_table(self, ffn: int, blk: str, hf: str) -> list[Row]:
        if self.activation != "relu":
            return super().up_table(ffn, blk, hf)
        gain = amplified(RELU_GAIN)
        up = linear(blk + "ffn_up", hf + "fc1", (ffn, self.width), gain, bias=self.bias)
        return [*up, filled(blk + "ffn.act.scales", (ffn,), RELU_GAIN)]  # llama.cpp divides by it

    def gain(self, g: Tracer, i: int) -> float:
        if (scales := g.tensors.get(f"blk.{i}.ffn.act.scales")) is None:
            return 1
        values = floats(scales)
        if not 1 <= values.min() == values.max() < 65504:
            raise ValueError(f"{scales.name} is not one number from 1 to 65504 throughout")
        return float(values.min())

    def stock_caveat(self) -> str | None:
        if self.activation != "relu":
            return None
        return (
            f"computes ReLU as gelu({RELU_GAIN}x)/{RELU_GAIN}, which is within "
            f"{0.17 / RELU_GAIN:.3f} of it; on a GPU that sums in f16, x must stay under "
            f"{65504 // RELU_GAIN}"
        )
