"""SmolLM3: a Llama that leaves every fourth layer unrotated."""

from functools import partial
from typing import Self

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.windows import sliding_layers, window_within
from ggufsmith.arch.settings import usual_fields
from ggufsmith.arch.transforms import interleave_halves

_PERIOD = 4  # which llama.cpp has no key for


class SmolLm3(Architecture):
    name = "smollm3"
    checkpoint_classes = ("SmolLM3ForCausalLM",)
    model_types = ("smollm3",)
    config_defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "sliding_window": None,
    }

    rope: p.Rotation
    epsilon: float = key("attention.layer_norm_rms_epsilon")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("hidden_act", ["silu", "swish"])
        config.require("attention_bias", [False])
        config.require("mlp_bias", [False])
        fields = usual_fields(config)
        rotated = [_rotates(i) for i in range(fields["layers"])]
        if (flags := config.typed("no_rope_layers", [bool])) is None:  # in which 1 means rope
            config.require("no_rope_layer_interval", [_PERIOD])
        elif flags[: len(rotated)] != rotated:
            raise config.unsupported("this no_rope_layers", "a 0 for every fourth layer")
        switched_on = config.get("use_sliding_window", bool, False)
        slides = sliding_layers(config, len(rotated), lambda i: switched_on and not rotated[i])
        if any(slides) and window_within(config, fields["context"]) is not None:
            what = "the sliding_window that use_sliding_window or layer_types asks for"
            raise config.unsupported(what, "full attention")
        return cls(**fields)

    def parts(self) -> Part:
        norm = partial(p.RmsNorm, width=self.width, epsilon=self.epsilon)
        ffn = p.FeedForward(self.sizes(), "silu", bias="never")
        pairs = interleave_halves(self.head_width, self.head_width)

        def layer(i: int) -> list[Part]:
            attention = p.SelfAttention(
                self.sizes(),
                # Unrotated rows could keep their order, but other converters change it too.
                transforms={} if _rotates(i) else dict.fromkeys(("attn_q", "attn_k"), pairs),
                output_bias="never",
                rotation=self.rope if _rotates(i) else None,
                interleaved=True,
            )
            return [
                p.Residual([norm("attn_norm", "input_layernorm"), attention]),
                p.Residual([norm("ffn_norm", "post_attention_layernorm"), ffn]),
            ]

        return p.Decoder(
            embedding=[p.Embedding("model.embed_tokens", self.width)],
            layers=[layer(i) for i in range(self.layers)],
            head=[norm("output_norm", "model.norm"), p.Head("lm_head", self.width, self.tied)],
        )


def _rotates(layer: int) -> bool:
    return (layer + 1) % _PERIOD != 0
