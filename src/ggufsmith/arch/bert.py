"""BERT, as an embedder: every token sees the whole text, and each norm follows its residual."""

from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.embedder import POOLED_BY, POOLINGS, pooling_name
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import plain_sizes
from ggufsmith.arch.table import ANY, Row
from ggufsmith.arch.transforms import in_f32
from ggufsmith.graph import Tracer, Value

_ATTENTION = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
}
_FFN = {"ffn_up": "intermediate.dense", "ffn_down": "output.dense"}
_TRAINING_HEADS = ("pooler.", "cls.predictions.", "cls.seq_relationship.")


class Bert(Architecture):
    name = "bert"
    checkpoint_classes = ("BertModel", "BertForMaskedLM", "BertForPreTraining")
    model_types = ("bert",)
    tokenizer_class = "Bert"
    config_defaults = {"hidden_act": "gelu"}
    can_embed = True
    is_causal = False
    neutral_keys = {"attention.causal": False}

    epsilon: float = key("attention.layer_norm_epsilon")
    causal: bool = key("attention.causal")
    pooling_type: int | None = key("pooling_type", absent=None)
    gelu: p.Gelu

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooling is None:
            raise ValueError("it has no pooling_type, which is 1 for the mean and 2 for [CLS]")

    @property
    def pooling(self) -> str | None:
        return pooling_name(self.pooling_type)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("position_embedding_type", ["absolute"])
        config.require("is_decoder", [False])
        config.require("add_cross_attention", [False])
        config.require("pruned_heads", [{}])
        layers, width = config.get("num_hidden_layers", int), config.get("hidden_size", int)
        context = config.not_null("max_position_embeddings", int, 512)
        ffn, heads = config.get("intermediate_size", int), config.get("num_attention_heads", int)
        return cls(
            **plain_sizes(layers, context, width, ffn, heads),
            epsilon=config.not_null("layer_norm_eps", float, 1e-12),
            causal=False,
            pooling_type=POOLINGS[config.get(POOLED_BY, str, "mean")],
            gelu=p.Gelu.from_config(config, "hidden_act"),
        )

    def parts(self) -> Part:
        d, sizes = self.width, self.sizes()
        norm = partial(p.LayerNorm, width=d, epsilon=self.epsilon)
        layer = [
            p.Residual([p.SelfAttention(sizes, _ATTENTION, bias=True, causal=False)]),
            norm("attn_output_norm", "attention.output.LayerNorm"),
            p.Residual([p.FeedForward(sizes, self.gelu.function, _FFN, bias=True)]),
            norm("layer_output_norm", "output.LayerNorm"),
        ]
        embedding = [
            p.Embedding("embeddings.word_embeddings", d),
            FirstTokenType("embeddings.token_type_embeddings.weight", d),
            p.Positions("embeddings.position_embeddings", (self.context, d)),
            norm("token_embd_norm", "embeddings.LayerNorm"),
        ]
        return p.Decoder(embedding, [layer] * self.layers, head=[], source="encoder.layer")

    def stock_caveat(self) -> str | None:
        if not self.gelu.with_erf:
            return None
        return "computes GELU with tanh, which moves all-MiniLM-L6-v2's cosines by about 2e-6"

    def passes_over(self, name: str) -> bool:
        return name.startswith(_TRAINING_HEADS)


class FirstTokenType(Part):
    """Adds the row that marks the first text of a pair. A text to embed has no second."""

    source: str
    width: int

    def rows(self) -> list[Row]:
        """In F32, since llama.cpp adds the row as it is stored."""
        return [Row("token_types.weight", self.source, (ANY, self.width), in_f32, when=True)]

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.add(x, g.embed("token_types", "first")) if g.find("token_types.weight") else x
