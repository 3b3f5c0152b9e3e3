"""GPT-J: attention and feed-forward side by side on one norm, and a partly rotated head.

llama.cpp has no GPT-J, but its Phi-2 is the same function with the rotary pairs laid out otherwise.
"""

from collections.abc import Collection
from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import SHORT_NAMES, plain_sizes
from ggufsmith.arch.table import VOCABULARY, Row, filled

_ATTENTION = {f"attn_{x}": f"attn.{x}_proj" for x in "qkv"} | {"attn_output": "attn.out_proj"}
_FFN = {"ffn_up": "mlp.fc_in", "ffn_down": "mlp.fc_out"}


class GptJ(Architecture):
    name = "gptj"
    checkpoint_classes = ("GPTJForCausalLM",)
    model_types = ("gptj",)
    tokenizer_class = "GPT2"
    leftovers = (".attn.bias", ".attn.masked_bias")
    config_aliases = SHORT_NAMES

    rope: p.PartialRotation
    epsilon: float = key("attention.layer_norm_epsilon")
    gelu: p.Gelu

    @classmethod
    def from_config(cls, config: Config) -> Self:
        layers, width = config.get("n_layer", int), config.get("n_embd", int)
        context, ffn = config.get("n_positions", int, 2048), config.get("n_inner", int, 4 * width)
        return cls(
            **plain_sizes(layers, context, width, ffn, config.get("n_head", int)),
            epsilon=config.not_null("layer_norm_epsilon", float, 1e-5),
            rope=p.PartialRotation(width=config.not_null("rotary_dim", int, 64)),
            gelu=p.Gelu.from_config(config, "activation_function"),
            tied=config.get("tie_word_embeddings", bool, False),
        )

    def parts(self) -> Part:
        d, as_phi2 = self.width, self.name == "phi2"
        norm = partial(p.LayerNorm, width=d, epsilon=self.epsilon)
        attention = p.SelfAttention(
            self.sizes(),
            _ATTENTION,
            bias="never",
            rotation=self.rope,
            interleaved=not as_phi2,
            saved_interleaved=True,
        )
        ffn = p.FeedForward(self.sizes(), self.gelu.function, _FFN, bias="always")
        block = p.Parallel(norm("attn_norm", "ln_1"), [attention, ffn])
        zeros = [filled("attn_output.bias", (d,), 0)] if as_phi2 else []
        return p.Decoder(
            embedding=[p.Embedding("transformer.wte", d)],
            layers=[[block, *zeros]] * self.layers,
            head=[
                norm("output_norm", "transformer.ln_f"),
                p.Head("transformer.wte" if self.tied else "lm_head", d, tied=None),
                Row("output.bias", "lm_head.bias", (VOCABULARY,)),
            ],
            source="transformer.h",
        )

    def stock_form(self) -> Architecture:
        return GptJAsPhi2(**vars(self))

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return None if self.stands_for else "it has no gptj; convert with --layout stock"


class GptJAsPhi2(GptJ):
    name = "phi2"
    stands_for = "gptj"
