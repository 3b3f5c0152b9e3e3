"""OPT: learned positions and ReLU. The 350m size also has its norms after each sum, and an
embedding narrower than its layers.

llama.cpp has no OPT. Its MPT has everything but ReLU, for which gelu(kx) / k stands in.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch import transforms as t
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.gelu import GELUS
from ggufsmith.arch.settings import plain_sizes
from ggufsmith.arch.table import Row, Sources, filled
from ggufsmith.graph import Tracer
from ggufsmith.graph.ops import Activation, Value
from ggufsmith.quant.codec import floats

# The k above. gelu(kx) / k is within 0.17 / k of ReLU, and a GPU that sums in f16 needs kx < 65504.
RELU_GAIN = 64
_HF = "model.decoder."
_TOKENS, _IN, _OUT = (_HF + name for name in ("embed_tokens", "project_in", "project_out"))
_APART: dict[str, Sources] = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"}
_FUSED: dict[str, Sources] = {"attn_qkv": tuple(f"self_attn.{x}_proj" for x in "qkv")}
_FFN = {"ffn_up": "fc1", "ffn_down": "fc2"}
_FIRST = ("token_embd", "output", "project_in", "project_out")
_FIRST_IN_A_LAYER = ("attn_norm", *_APART, *_FUSED, "attn_output", "ffn_norm")


class Opt(Architecture):
    name = "opt"
    checkpoint_classes = ("OPTForCausalLM",)
    model_types = ("opt",)
    tokenizer_class = "GPT2"
    leftovers = ()

    epsilon: float = key("attention.layer_norm_epsilon", absent=1e-5)
    activation: str = key("hidden_activation", absent="relu")
    norm_first: bool = key("norm_before_residual", absent=True)
    final_norm: bool = key("final_norm", absent=True)
    token_width: int = key("token_embedding_length", absent=lambda a: a.width)
    gelu: p.Gelu
    bias: bool = True
    affine: bool = True  # the norms have weights

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation not in ("relu", "gelu") or not self.token_width:
            raise ValueError(f"{self.activation!r} is no activation, or the embedding is empty")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        layers, width = config.get("num_hidden_layers", int), config.get("hidden_size", int)
        context = config.get("max_position_embeddings", int, 2048)
        ffn, heads = config.get("ffn_dim", int), config.get("num_attention_heads", int)
        norm_first = config.not_null("do_layer_norm_before", bool, True)
        return cls(
            **plain_sizes(layers, context, width, ffn, heads),
            activation="gelu" if config.values.get("activation_function") in GELUS else "relu",
            gelu=p.Gelu.from_config(config, "activation_function", "relu"),
            norm_first=norm_first,
            final_norm=norm_first and not config.get("_remove_final_layer_norm", bool, False),
            token_width=config.get("word_embed_proj_dim", int, width),
            tied=config.get("tie_word_embeddings", bool, True),
            bias=config.not_null("enable_bias", bool, True),
            affine=config.not_null("layer_norm_elementwise_affine", bool, True),
        )

    def parts(self) -> Part:
        d, narrow, bias, as_mpt = self.width, self.token_width, self.bias, self.name == "mpt"
        norm = partial(p.LayerNorm, width=d, epsilon=self.epsilon, affine=self.affine)
        sources = (_FUSED if as_mpt else _APART) | {"attn_output": "self_attn.out_proj"}
        attention = p.SelfAttention(self.sizes(), sources, {"attn_qkv": t.stacked}, bias=bias)
        activation: Activation = "relu" if self.activation == "relu" else self.gelu.function
        ffn = p.FeedForward(self.sizes(), activation, _FFN, bias=bias)
        if as_mpt and self.activation == "relu":
            gain = _ReluGain(self.ffn_widths[0])
            ffn = replace(ffn, transforms={"ffn_up": t.amplified(RELU_GAIN)}, inner=[gain])
        first = norm("attn_norm", "self_attn_layer_norm")
        second = norm("ffn_norm", "final_layer_norm")
        layer: list[Part] = [p.Residual([first, attention]), p.Residual([second, ffn])]
        if not self.norm_first:
            layer = [p.Residual([attention]), first, p.Residual([ffn]), second]

        tokens: list[Part] = [p.Embedding(_TOKENS, narrow)]
        head: list[Part] = [p.Head("lm_head", narrow, self.tied)]
        if narrow != d and as_mpt:  # which has no projections, so they are multiplied out
            tokens = [p.Embedding((_TOKENS, _IN), d, lambda e, w: t.product(e, t.transposed(w)))]
            head = [p.Head((_TOKENS if self.tied else "lm_head", _OUT), d, None, t.product)]
        elif narrow != d:
            tokens.append(p.Projection("project_in", _IN, (d, narrow)))
            head.insert(0, p.Projection("project_out", _OUT, (narrow, d)))
        if self.final_norm:
            head.insert(0, norm("output_norm", _HF + "final_layer_norm"))
        offset = t.without_first_rows(2)  # position p reads row p + 2
        return p.Decoder(
            embedding=[*tokens, p.Positions(_HF + "embed_positions", (self.context, d), offset)],
            layers=[layer] * self.layers,
            head=head,
            source=_HF + "layers",
            first=_FIRST + _FIRST_IN_A_LAYER,
        )

    def stock_form(self) -> Architecture:
        return OptAsMpt(**vars(self)) if self.norm_first and self.final_norm else self

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        if not self.norm_first:
            return "none of its decoders has norms after the residual sums, as this OPT does"
        if not self.final_norm:
            return "all of its decoders end in a norm, and this OPT does not"
        return None if self.stands_for else "it has no opt; convert with --layout stock"


class OptAsMpt(Opt):
    name = "mpt"
    stands_for = "opt"
    neutral_keys = {"attention.max_alibi_bias": 0, "attention.clamp_kqv": 0}

    def stock_caveat(self) -> str | None:
        if self.activation != "relu":
            return super().stock_caveat()
        return (
            f"computes ReLU as gelu({RELU_GAIN}x)/{RELU_GAIN}, which is within "
            f"{0.17 / RELU_GAIN:.3f} of it; on a GPU that sums in f16, x must stay under "
            f"{65504 // RELU_GAIN}"
        )


class _ReluGain(Part):
    """Divides, as llama.cpp does, by what ffn_up has been multiplied by."""

    width: int

    def rows(self) -> Iterator[Row]:
        yield filled("ffn.act.scales", (self.width,), RELU_GAIN)

    def forward(self, g: Tracer, x: Value) -> Value:
        values = floats(scales := g.tensors[g.scope + "ffn.act.scales"])
        if not 1 <= values.min() == values.max() < 65504:
            raise ValueError(f"{scales.name} is not one number from 1 to 65504 throughout")
        return g.scale(x, 1 / float(values.min()))
