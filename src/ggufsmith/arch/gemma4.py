"""Gemma 4: sliding and full layers with heads of two widths. The small models give each layer an
input of its own, and their last layers read earlier keys and values. One large model has experts
beside its feed-forward."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Architecture, Part, Sizes
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import Flags, key
from ggufsmith.arch.parts.rotation import for_layers, rope_parameters
from ggufsmith.arch.parts.windows import FULL, PATTERN, SIZE, SLIDING, sliding_layers
from ggufsmith.arch.settings import usual_fields
from ggufsmith.arch.table import Row

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_STILL = 1e30  # the divisor of a pair that does not turn
_KEYS_OR_VALUES = re.compile(r"(?:layers|blk)\.(\d{1,9})\.(?:self_attn\.|attn_)[kv][._]")


class Gemma4(Architecture):
    name = "gemma4"
    checkpoint_classes = ("Gemma4ForCausalLM", "Gemma4TextModel")
    model_types = ("gemma4_text",)
    tokenizer_class = "Gemma"
    config_defaults = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
    }
    per_layer_settings = ("head_dim", "num_key_value_heads")
    uniform = False

    rope: p.Rotation  # of the full layers, as `head_width` is
    epsilon: float = key("attention.layer_norm_rms_epsilon")
    slides: Flags = key(PATTERN)
    window: int = key(SIZE)
    window_head_width: int = key(
        "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
    )
    window_rope_base: float = key("rope.freq_base_swa", absent=10000.0)
    sharing_layers: int = key("attention.shared_kv_layers", absent=0)  # the last ones
    input_width: int = key("embedding_length_per_layer_input")  # 0 for none
    logit_cap: float = key("final_logit_softcapping", absent=30.0)  # 0 for none
    gelu: p.Gelu
    keys_are_values: bool = False  # in the full layers

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 in (*self.heads, *self.kv_heads, *self.ffn_widths, self.window):
            raise ValueError("a size or the sliding_window is 0")
        if min(self.window_rope_base, self.logit_cap or 1) < 1e-3:
            raise ValueError("the softcap or the windows' rope base is 0")
        if self.window_head_width % 2 or not self.window_head_width:
            raise ValueError(f"cannot rotate a head of {self.window_head_width} columns")
        if self.rope.factor or self.rope.length != 1:
            raise ValueError("rope scaling is not implemented for gemma4")
        for layer in range(max(0, self._first_sharing), self.layers):
            owner = self._owner(layer)
            if owner is None or self.sizes(owner)[3:] != self.sizes(layer)[3:]:
                cause = f"num_kv_shared_layers and layer_types leave layer {layer} no keys to share"
                raise ValueError(cause)

    @classmethod
    def from_config(cls, config: Config) -> "Gemma4":
        config.require("attention_bias", [False])
        config.require("use_bidirectional_attention", ["vision"])  # which leaves text causal
        config.require("rope_scaling", [None])
        config.require("attention_chunk_size", [None])
        flat = {"rope_parameters": None, "partial_rotary_factor": None, "rope_theta": 1e4}
        fields = usual_fields(Config(config.source, {**config.values, **flat}))
        layers = fields["layers"]
        slides = (*sliding_layers(config, layers, lambda i: i % 6 < 5)[:-1], False)
        keys_are_values = config.not_null("attention_k_eq_v", bool, False)
        width, kv_heads = _full_heads(config, slides, keys_are_values)
        sharing = config.not_null("num_kv_shared_layers", int, 0)
        doubled = sharing if config.not_null("use_double_wide_mlp", bool, False) else 0
        widths = enumerate(fields["ffn_widths"], doubled - layers)
        fields |= {
            "head_width": width,
            "kv_heads": tuple(fields["kv_heads"][0] if own else kv_heads for own in slides),
            "ffn_widths": tuple(2 * own if i >= 0 else own for i, own in widths),
            "rope": _rotation(config, FULL, width),
            "slides": slides,
            "window": config.get("sliding_window", int, fields["context"]),
            "window_head_width": fields["head_width"],
            "window_rope_base": _rotation(config, SLIDING, fields["head_width"]).base,
            "sharing_layers": sharing,
            "input_width": _input_width(config),
            "logit_cap": config.get("final_logit_softcapping", float, 0.0),
            "gelu": p.Gelu.from_config(config, "hidden_activation"),
            "keys_are_values": keys_are_values,
        }
        if not config.not_null("enable_moe_block", bool, False):
            return Gemma4(**fields)
        mixture = p.Mixture.from_config(config, "num_experts", chosen_name="top_k_experts")
        expert_width = config.get("moe_intermediate_size", int)
        return Gemma4Moe(**fields, mixture=mixture, expert_width=expert_width)

    def sizes(self, layer: int = 0) -> Sizes:
        own = self.window_head_width if self.slides[layer] else self.head_width
        return super().sizes(layer)._replace(head_width=own)

    def passes_over(self, name: str) -> bool:
        """The published models still hold the weights of the keys that no layer makes."""
        found = _KEYS_OR_VALUES.match(name)
        is_spare = found and self._first_sharing <= int(found[1]) < self.layers
        return bool(is_spare) or super().passes_over(name)

    def parts(self) -> Part:
        d, norm = self.width, self._norm
        inputs = p.LayerInputs(self.layers, d, self.input_width)
        sliding_rope = p.Rotation(width=self.window_head_width, base=self.window_rope_base)

        def layer(i: int) -> list[Part]:
            slides = self.slides[i]
            attention = p.SharingAttention(
                self.sizes(i),
                self.epsilon,
                rotation=sliding_rope if slides else self.rope,
                window=self.window if slides else None,
                has_keys=i < self._first_sharing,
                has_values=None if slides else not self.keys_are_values,
            )
            before, after = (
                norm("attn_norm", "input"),
                norm("post_attention_norm", "post_attention"),
            )
            own_input = p.LayerInput(inputs, i, self.gelu.function, self.epsilon)
            return [
                p.Residual([before, attention, after]),
                p.Residual([self._ffn(i), norm("post_ffw_norm", "post_feedforward")]),
                *([p.Residual([own_input])] if self.input_width else []),
                p.LayerScalar("layer_scalar"),
            ]

        embedding: list[Part | Row] = [p.Embedding("model.embed_tokens", d), p.Scaled(d**0.5)]
        embedding += [inputs] if self.input_width else []
        embedding += [replace(self.rope.divisors_row(), when=None)]
        head = p.Head("lm_head", d, self.tied, softcap=self.logit_cap or None)
        return p.Decoder(
            embedding=embedding,
            layers=[layer(i) for i in range(self.layers)],
            head=[p.RmsNorm("output_norm", "model.norm", d, self.epsilon), head],
        )

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        first = self._first_sharing
        if first < 2 or not any(self.slides):
            return "its gemma4 needs sliding layers, and two layers with keys of their own"
        if any(self._owner(i) != first - 1 - self.slides[i] for i in range(first, self.layers)):
            return "its gemma4 can share only the keys of a sliding layer and the full one after it"
        return None

    @property
    def _first_sharing(self) -> int:
        return self.layers - self.sharing_layers

    def _owner(self, layer: int) -> int | None:
        """Whose keys and values a sharing layer reads."""
        kind, earlier = self.slides[layer], range(self._first_sharing)
        return next((i for i in reversed(earlier) if self.slides[i] == kind), None)

    def _norm(self, name: str, source: str, suffix: str = "") -> Part:
        return p.RmsNorm(name + suffix, f"{source}_layernorm{suffix}", self.width, self.epsilon)

    def _ffn(self, layer: int) -> Part:
        dense = p.FeedForward(self.sizes(layer), self.gelu.function, bias="never")
        return p.Chain([self._norm("ffn_norm", "pre_feedforward"), dense])


class Gemma4Moe(Gemma4):
    name = "gemma4"
    has_experts = True

    mixture: p.Mixture
    expert_width: int = key("expert_feed_forward_length")

    def _ffn(self, layer: int) -> Part:
        after = partial(self._norm, "post_ffw_norm", "post_feedforward")
        experts = p.RoutedExperts(
            self.mixture,
            self.width,
            self.expert_width,
            self.gelu.function,
            router="router.proj",
            source="experts",
            scales="router.per_expert_scale",
            before_router=[p.RouterNorm("router.scale", self.width, self.epsilon)],
            before_experts=[self._norm("pre_ffw_norm", "pre_feedforward", "_2")],
        )
        return p.Sum(p.Chain([super()._ffn(layer), after("_1")]), p.Chain([experts, after("_2")]))


class Gemma4Unified(Gemma4):
    """transformers' name for the 12B. Its files are plain ones."""

    name = "gemma4"
    checkpoint_classes = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedTextModel")
    model_types = ("gemma4_unified_text",)
    config_defaults = Gemma4.config_defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    }

    @classmethod
    def from_config(cls, config: Config) -> Gemma4:
        unread = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
        return Gemma4.from_config(Config(config.source, {**config.values, **unread}))


def _full_heads(config: Config, slides: Flags, keys_are_values: bool) -> tuple[int, int]:
    """The head width and the KV heads of the full layers, in either of a config's dialects."""
    usual = config.get("head_dim", int), config.get("num_key_value_heads", int)
    if "per_layer_config" not in config.values:
        own = config.optional("num_global_key_value_heads", int) if keys_are_values else None
        return config.not_null("global_head_dim", int, 512), own or usual[1]
    sections, found = config.section("per_layer_config"), dict.fromkeys(range(len(slides)), usual)
    for index in sections.values:
        if not (index.isascii() and index.isdigit()):
            raise ValueError(f"per_layer_config has {index!r:.40}, which is no layer's number")
        get = sections.section(index).get
        found[int(index)] = (
            get("head_dim", int, usual[0]),
            get("num_key_value_heads", int, usual[1]),
        )
    full = found[len(slides) - 1]
    if any(found[i] != (usual if own else full) for i, own in enumerate(slides)):
        raise config.unsupported("this per_layer_config", "the same heads in all layers of a type")
    return full


def _rotation(config: Config, kind: str, head_width: int) -> p.Rotation:
    """Proportional rope spreads its pairs over the whole head, and turns only the first."""
    by_kind = config.section("rope_parameters").values or _ROPES
    own = Config(config.source, {"rope_parameters": by_kind})
    if kind not in by_kind and kind == FULL:
        raise config.unsupported(f"rope_parameters without {kind}", "both types of layer in it")
    rope = rope_parameters(for_layers(own, kind, None, 1e4), 0)
    kinds = ["default", "proportional"] if kind == FULL else ["default"]
    if (rope_type := rope.get("rope_type", str, "default")) not in kinds:
        what = f"rope_type {rope_type!r:.60} for {kind}, in rope_parameters,"
        raise config.unsupported(what, " or ".join(kinds))
    if head_width > 1 << 16:  # nothing has bounded it yet
        raise ValueError(f"a head has {head_width} columns")
    divisors = (1.0,) * (head_width // 2)
    if rope_type == "proportional":
        share = rope.get(
            "partial_rotary_factor", float, config.get("partial_rotary_factor", float, 1)
        )
        turning, factor = int(share * head_width // 2), rope.get("factor", float, 1.0)
        divisors = tuple(factor if i < turning else _STILL for i in range(len(divisors)))
    return p.Rotation(width=head_width, base=rope.get("rope_theta", float), divisors=divisors)


def _input_width(config: Config) -> int:
    width = config.not_null("hidden_size_per_layer_input", int, 256)
    rows = {config.get(f"vocab_size{x}", int, 262144) for x in ("", "_per_layer_input")}
    if width and len(rows) > 1:
        raise config.unsupported("a vocab_size_per_layer_input other than vocab_size", "both alike")
    return width
