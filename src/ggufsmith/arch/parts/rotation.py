"""Rotary positions: their keys, their scalings, and both config dialects."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from ggufsmith.arch.base import Architecture, KeyGroup, Sizes
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.table import Row
from ggufsmith.arch.transforms import constant
from ggufsmith.container import Floats
from ggufsmith.errors import Error
from ggufsmith.graph import Tracer, Value
from ggufsmith.quant.codec import floats

_DIVISORS = "rope_freqs.weight"
_ORIGINAL = "original_max_position_embeddings"


class Rotation(KeyGroup):
    """Of whole heads."""

    partial: ClassVar[bool] = False
    neutral_keys = {"rope.scaling.attn_factor": 1}

    width: int = key("rope.dimension_count", absent=lambda a: a.head_width)
    base: float = key("rope.freq_base", absent=10000.0)
    scaling: str | None = key("rope.scaling.type", absent=None)  # absent means linear
    factor: float | None = key("rope.scaling.factor", absent=None, formerly="rope.scale_linear")
    yarn_context: int | None = key("rope.scaling.original_context_length", absent=None)
    divisors: tuple[float, ...] = ()  # one for each pair, stored as a tensor
    is_dynamic: bool = False

    @classmethod
    def from_config(cls, config: Config, head_width: int, context: int) -> Self:
        rope = _parameters(config, context)
        plain = cls(width=head_width, base=rope.not_null("rope_theta", float, 10000.0))
        kind = rope.get("rope_type", str, rope.get("type", str, "default"))
        if kind != "default":  # which rotates whole heads, whatever this says
            rope.require("partial_rotary_factor", [1])
        match kind:
            case "default":
                return plain
            case "dynamic":
                return replace(plain, is_dynamic=True)
            case "linear":
                return replace(plain, scaling="linear", factor=_factor(rope))
            case "yarn":
                original = rope.get(_ORIGINAL, int)
                factor = _yarn_factor(rope, context / original)
                return replace(plain, scaling="yarn", factor=factor, yarn_context=original)
            case "llama3":
                return replace(plain, divisors=_llama3_divisors(rope, plain.base, plain.width))
        raise config.unsupported(
            f"rope_type {kind!r:.60}", "linear, llama3, yarn, dynamic or default"
        )

    def check(self, model: Architecture) -> None:
        if self.width % 2 or not 0 < self.width <= model.head_width:
            raise ValueError(f"cannot rotate {self.width} of {model.head_width} head columns")
        if self.scaling not in (None, "none", "linear", "yarn"):
            raise ValueError(f"rope scaling {self.scaling!r} is not implemented")
        if self.scaling == "yarn" and self.width != model.head_width:
            raise ValueError("rope scaling 'yarn' is not implemented for a part of a head")
        if self.base == 0 or (self.scaling == "yarn" and self.base <= 1):
            raise ValueError(f"the rope base is {self.base:g}")
        if self.divisors and all(row.name != _DIVISORS for row in model.table()):
            raise ValueError(f"rope_type 'llama3' is not implemented for {model.name}")
        if self.width != model.head_width and not self.partial:  # which llama.cpp refuses too
            raise ValueError(f"it rotates {self.width} of {model.head_width} head columns")

    def omission(self, model: Architecture) -> str | None:
        if not self.is_dynamic:
            return None
        return f"dynamic rope scaling, which changes nothing within {model.context:,} tokens"

    def divisors_row(self) -> Row:
        """For a family that has it in llama.cpp. Without it, llama3 scaling is refused."""
        divisors = constant(np.array(self.divisors))
        return Row(_DIVISORS, (), (self.width // 2,), divisors, when=bool(self.divisors))

    def rotate(self, g: Tracer, q: Value, k: Value, sizes: Sizes, interleaved: bool) -> list[Value]:
        with np.errstate(all="ignore"):
            frequencies = _frequencies(self.base, self.width)
            if self.factor and self.scaling != "none":
                slowed = self._yarn_shares(sizes.context) if self.scaling == "yarn" else 1
                frequencies /= self.factor / (slowed + (1 - slowed) * self.factor)
            if divisors := g.tensors.get(_DIVISORS):
                frequencies /= floats(divisors)[0]
        if not np.isfinite(frequencies).all():
            raise ValueError("the rope base, factor or rope_freqs make a frequency infinite")
        q, k = (g.rope(x, sizes.head_width, frequencies, interleaved=interleaved) for x in (q, k))
        if self.scaling == "yarn":  # which lengthens Q and K alike; Q can take both shares
            q = g.scale(q, _yarn_length(self.factor or 1) ** 2)
        return [q, k]

    def _yarn_shares(self, context: int) -> Floats:
        """How far each pair is slowed: not at all if it turned 32 times or more within the original
        context, wholly if at most once, and evenly by its index in between."""

        def pair_turning(times: int) -> float:
            wavelength = (self.yarn_context or context) / times
            return self.width / 2 * math.log(wavelength / math.tau, self.base)

        first = max(math.floor(pair_turning(32)), 0)
        last = min(math.ceil(pair_turning(1)), self.width - 1)
        pairs = np.arange(self.width // 2, dtype=np.float32)
        return np.clip((pairs - first) / max(last - first, 0.001), 0, 1)


class PartialRotation(Rotation):
    """Of the first `width` columns of each head."""

    partial = True


def _parameters(config: Config, context: int) -> Config:
    """transformers 5 moved `rope_theta` and `rope_scaling` into one object."""

    def picked(source: Config, *names: str) -> dict[str, Any]:
        return {name: source.values[name] for name in names if name in source.values}

    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    for name, section in (("rope_scaling", old), ("rope_parameters", new)):
        if any(isinstance(value, dict) for value in section.values.values()):
            raise Error(
                f"{name} has values for each type of layer, which is not implemented",
                f"if the layers agree, put their values directly in {name}",
                file=config.source,
            )
    rope = old if old.values else new
    # Model cards say to add rope_scaling. transformers then forgets the base in rope_parameters,
    # which nobody means.
    outer = picked(config, "rope_theta", "partial_rotary_factor")
    outer = picked(new, "rope_theta") | {k: v for k, v in outer.items() if v is not None}
    values = {_ORIGINAL: context, **outer, **rope.values, **picked(config, _ORIGINAL)}
    return Config(config.source, picked(config, "rope_theta") | values)


def _factor(rope: Config, default: float | None = None) -> float:
    if not 1e-30 < (factor := rope.get("factor", float, default)) < 1e30:
        raise ValueError(f"the rope factor is {factor}")
    return factor


def _yarn_factor(rope: Config, implied: float) -> float:
    """llama.cpp reads no keys for YaRN's other settings, so they must be as it assumes."""
    factor = _factor(rope, implied)
    rope.require("beta_fast", [32])
    rope.require("beta_slow", [1])
    if not rope.not_null("truncate", bool, True):
        raise rope.unsupported("truncate = false", "true")
    usual = _yarn_length(factor)
    if (given := rope.optional("attention_factor", float)) is not None:
        if not math.isclose(given, usual, rel_tol=1e-5):
            raise rope.unsupported(f"attention_factor = {given}", f"YaRN's own, {usual:.6g}")
    elif rope.optional("mscale", float) and rope.optional("mscale_all_dim", float):
        raise rope.unsupported("mscale with mscale_all_dim", "neither")
    return factor


def _yarn_length(factor: float) -> float:
    return 1 + 0.1 * math.log(max(1, factor))


def _frequencies(base: float, width: int) -> Floats:
    return (base ** -(np.arange(0, width, 2) / width)).astype(np.float32)


def _llama3_divisors(rope: Config, base: float, width: int) -> tuple[float, ...]:
    """1 for pairs that turn often within the original context, `factor` for those that do not."""
    if width > 1 << 16:  # nothing has bounded it yet
        raise ValueError(f"a head has {width} columns")
    low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    if not low <= high:
        raise ValueError("low_freq_factor is above high_freq_factor")
    context = rope.get(_ORIGINAL, int)
    with np.errstate(all="ignore"):
        turns = context * _frequencies(base, width).astype(np.float64) / (2 * np.pi)
    if not np.isfinite(turns).all():
        raise ValueError("the rope base makes a frequency infinite")
    unscaled = np.interp(turns, [low, high], [0, 1])
    return tuple(1 / ((1 - unscaled) / _factor(rope) + unscaled))
