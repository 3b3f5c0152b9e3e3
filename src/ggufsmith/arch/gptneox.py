"""GPT-NeoX, as in Pythia: layer norms, a partly rotated head, and branches that usually run side
by side."""

from collections.abc import Mapping
from functools import partial
from typing import Self

import numpy as np

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.settings import plain_sizes
from ggufsmith.arch.transforms import regrouped_qkv, scale_outputs
from ggufsmith.container import Tensor

_ATTENTION = {"attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"}
_FFN = {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
_TOKENS = "gpt_neox.embed_in"


class GptNeoX(Architecture):
    name = "gptneox"
    checkpoint_classes = ("GPTNeoXForCausalLM",)
    model_types = ("gpt_neox",)
    tokenizer_class = "GPTNeoX"
    leftovers = ("rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias")
    config_defaults = {"hidden_act": "gelu"}

    rope: p.PartialRotation
    epsilon: float = key("attention.layer_norm_epsilon")
    parallel: bool = key("use_parallel_residual")
    gelu: p.Gelu

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("attention_bias", [True])
        layers, width = config.get("num_hidden_layers", int), config.get("hidden_size", int)
        context = config.not_null("max_position_embeddings", int, 2048)
        ffn, heads = config.get("intermediate_size", int), config.get("num_attention_heads", int)
        config.require("head_dim", [width // heads])
        # Outside rope_parameters, only its own names count.
        renamed = {
            "rope_theta": config.not_null("rotary_emb_base", float, 10000.0),
            "partial_rotary_factor": config.not_null("rotary_pct", float, 0.25),
        }
        rope = Config(config.source, {**config.values, **renamed})
        return cls(
            **plain_sizes(layers, context, width, ffn, heads),
            tied=config.get("tie_word_embeddings", bool, False),
            rope=p.PartialRotation.from_config(rope, width // heads, context),
            epsilon=config.not_null("layer_norm_eps", float, 1e-5),
            parallel=config.not_null("use_parallel_residual", bool, True),
            gelu=p.Gelu.from_config(config, "hidden_act"),
        )

    def parts(self) -> Part:
        norm = partial(p.LayerNorm, width=self.width, epsilon=self.epsilon)
        regrouped = {"attn_qkv": regrouped_qkv(self.head_width)}
        attention = p.SelfAttention(
            self.sizes(), _ATTENTION, regrouped, "always", rotation=self.rope
        )
        ffn = p.FeedForward(self.sizes(), self.gelu.function, _FFN, bias="always")
        branches: list[list[Part]] = [
            [norm("attn_norm", "input_layernorm"), attention],
            [norm("ffn_norm", "post_attention_layernorm"), ffn],
        ]
        layer: list[Part] = list(map(p.Residual, branches))
        if self.parallel:
            layer = [p.Parallel(p.Chain([]), list(map(p.Chain, branches)))]
        head = p.Head(_TOKENS if self.tied else "lm_head", self.width, tied=None)
        return p.Decoder(
            embedding=[p.Embedding(_TOKENS, self.width)],
            layers=[layer] * self.layers,
            head=[norm("output_norm", "gpt_neox.final_layer_norm"), head],
            source="gpt_neox.layers",
        )

    def settled(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """K's bias in the unrotated columns adds the same to all of a query's scores, so it is
        dropped. Pythia's is 30 times its keys, which in an F16 cache costs a KL of 1.6e-3."""
        biases = {
            name: tensor
            for name, tensor in tensors.items()
            if name.endswith("attn_qkv.bias") and tensor.shape == (3 * self.width,)
        }
        if not biases:  # nothing has bounded the width yet
            return tensors
        kept = np.ones((3, self.width), np.float32)
        kept[1] = np.arange(self.width) % self.head_width < self.rope.width
        return {**tensors, **{name: scale_outputs(x, kept.ravel()) for name, x in biases.items()}}
