"""Rotary positions: their keys, their scalings, and both config dialects."""

import math
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from ggufsmith.arch.base import Architecture, KeyGroup, Sizes
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.table import Row
from ggufsmith.arch.transforms import constant
from ggufsmith.container import Floats
from ggufsmith.graph import Tracer, Value
from ggufsmith.quant.codec import floats

_DIVISORS = "rope_freqs.weight"
# llama.cpp has no keys for these, so they must be as it assumes.
_YARN_SETTINGS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale_all_dim": None,
}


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
        """transformers 5 moved `rope_theta` and `rope_scaling` into one object."""
        rope = config.section("rope_scaling")
        rope = rope if rope.values else config.section("rope_parameters")
        for settings in (config, rope):
            settings.require("partial_rotary_factor", [1])
        base = rope.get("rope_theta", float, config.get("rope_theta", float, 10000.0))
        plain = cls(width=head_width, base=base)
        match rope.get("rope_type", str, rope.get("type", str, "default")):
            case "default":
                return plain
            case "dynamic":
                return replace(plain, is_dynamic=True)
            case "linear":
                return replace(plain, scaling="linear", factor=_factor(rope))
            case "yarn":
                for name, usual in _YARN_SETTINGS.items():
                    rope.require(name, [usual])
                name = "original_max_position_embeddings"
                original = config.get(name, int, rope.get(name, int, context))
                return replace(plain, scaling="yarn", factor=_factor(rope), yarn_context=original)
            case "llama3":
                return replace(plain, divisors=_llama3_divisors(rope, base, plain.width))
            case kind:
                raise config.unsupported(
                    f"rope scaling {kind!r}", "linear, llama3, yarn, dynamic or none"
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
            raise ValueError(f"rope scaling 'llama3' is not implemented for {model.name}")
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
            q = g.scale(q, (1 + 0.1 * math.log(max(1, self.factor or 1))) ** 2)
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


def _factor(rope: Config) -> float:
    if not (factor := rope.get("factor", float)) > 0:
        raise ValueError(f"the rope factor is {factor}")
    return factor


def _frequencies(base: float, width: int) -> Floats:
    return (base ** -(np.arange(0, width, 2) / width)).astype(np.float32)


def _llama3_divisors(rope: Config, base: float, width: int) -> tuple[float, ...]:
    """1 for pairs that turn often within the original context, `factor` for those that do not."""
    if width > 1 << 16:  # nothing has bounded it yet
        raise ValueError(f"a head has {width} columns")
    low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    context = rope.get("original_max_position_embeddings", int)
    with np.errstate(all="ignore"):
        turns = context * _frequencies(base, width).astype(np.float64) / (2 * np.pi)
    if not np.isfinite(turns).all():
        raise ValueError("the rope base makes a frequency infinite")
    unscaled = np.interp(turns, [low, high], [0, 1])
    return tuple(1 / ((1 - unscaled) / rope.get("factor", float) + unscaled))
