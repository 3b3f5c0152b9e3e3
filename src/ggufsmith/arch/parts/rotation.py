"""Rotary positions: their keys, their scalings, and both config dialects."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from ggufsmith.arch.base import Architecture, Departure, KeyGroup, Sizes
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import Sections, key
from ggufsmith.arch.parts.windows import FULL, SLIDING
from ggufsmith.arch.table import Row
from ggufsmith.arch.transforms import constant
from ggufsmith.container import Floats
from ggufsmith.errors import Error
from ggufsmith.graph import Tracer, Value
from ggufsmith.quant.codec import floats

DIVISORS = "rope_freqs.weight"
_ROUNDS = "rope.scaling.yarn_truncate"
ORIGINAL = "original_max_position_embeddings"


class Rotation(KeyGroup):
    """Of whole heads."""

    is_partial: ClassVar[bool] = False
    yarn_may_be_partial: ClassVar[bool] = False

    width: int = key("rope.dimension_count", absent=lambda a: a.head_width)
    base: float = key("rope.freq_base", absent=10000.0)
    scaling: str | None = key("rope.scaling.type", absent=None)  # absent means linear
    factor: float | None = key("rope.scaling.factor", absent=None, formerly="rope.scale_linear")
    yarn_context: int | None = key("rope.scaling.original_context_length", absent=None)
    yarn_rounds: bool | None = key(_ROUNDS, absent=None)  # the ends of its ramp; absent means yes
    # Lengthens the rotated pairs of Q and K, on top of what YaRN does. Absent means 1.
    attention_factor: float | None = key("rope.scaling.attn_factor", absent=None)
    divisors: tuple[float, ...] = ()  # one for each pair, stored as a tensor
    is_dynamic: bool = False

    @classmethod
    def from_config(cls, config: Config, head_width: int, context: int) -> Self:
        rope, width = rope_parameters(config, context), head_width
        kind = rope.get("rope_type", str, rope.get("type", str, "default"))
        if cls.is_partial:
            width = int(head_width * rope.not_null("partial_rotary_factor", float, 1.0))
        elif kind != "default":  # which rotates whole heads, whatever this says
            rope.require("partial_rotary_factor", [1])
        plain = cls(width=width, base=rope.not_null("rope_theta", float, 10000.0))
        return plain.scaled(kind, rope, context)

    def scaled(self, kind: str, rope: Config, context: int) -> Self:
        """With a config's `rope_parameters`, of this type."""
        match kind:
            case "default":
                return self
            case "dynamic":
                return replace(self, is_dynamic=True)
            case "linear":
                return replace(self, scaling="linear", factor=_factor(rope))
            case "yarn":
                return replace(self, scaling="yarn", **_yarn_fields(rope, context))
            case "llama3":
                return replace(self, divisors=_llama3_divisors(rope, self.base, self.width))
        raise rope.unsupported(
            f"rope_type {kind!r:.60}", "linear, llama3, yarn, dynamic or default"
        )

    def check(self, model: Architecture) -> None:
        if self.width % 2 or not 0 < self.width <= model.head_width:
            raise ValueError(f"cannot rotate {self.width} of {model.head_width} head columns")
        if self.scaling not in (None, "none", "linear", "yarn"):
            raise ValueError(f"rope scaling {self.scaling!r} is not implemented")
        if (
            self.scaling == "yarn"
            and self.width != model.head_width
            and not self.yarn_may_be_partial
        ):
            raise ValueError("rope scaling 'yarn' is not implemented for a part of a head")
        if self.attention_factor is not None and not 1e-9 < self.attention_factor < 1e9:
            raise ValueError(f"the rope's attention_factor is {self.attention_factor:g}")
        if self.base == 0 or (self.scaling == "yarn" and self.base <= 1):
            raise ValueError(f"the rope base is {self.base:g}")
        if self.divisors and all(row.name != DIVISORS for row in model.table()):
            raise ValueError(f"rope_type 'llama3' is not implemented for {model.name}")
        if self.width != model.head_width and not self.is_partial:  # which llama.cpp refuses too
            raise ValueError(f"it rotates {self.width} of {model.head_width} head columns")

    def omission(self, model: Architecture) -> str | None:
        if not self.is_dynamic:
            return None
        return f"dynamic rope scaling, which changes nothing within {model.context:,} tokens"

    def departures(self, model: Architecture) -> Iterator[Departure]:
        if self.scaling == "yarn" and self.yarn_rounds is False:
            what = "rounds the ends of YaRN's ramp, though truncate is false"
            yield Departure(what, "0.014 on a small random model", {_ROUNDS: None})

    def divisors_row(self) -> Row:
        """For a family that has it in llama.cpp. Without it, llama3 scaling is refused."""
        divisors = constant(np.array(self.divisors))
        return Row(DIVISORS, (), (self.width // 2,), divisors, when=bool(self.divisors))

    def rotate(self, g: Tracer, q: Value, k: Value, sizes: Sizes, interleaved: bool) -> list[Value]:
        return self.rotate_by(g, q, k, sizes, interleaved, DIVISORS)

    def rotate_by(
        self, g: Tracer, q: Value, k: Value, sizes: Sizes, interleaved: bool, divisors: str
    ) -> list[Value]:
        rope = partial(
            g.rope,
            head_width=sizes.head_width,
            frequencies=self.frequencies(g, sizes, divisors),
            interleaved=interleaved,
        )
        return [rope(q, length=self.length**2), rope(k)]  # Q can take K's share too

    def frequencies(self, g: Tracer, sizes: Sizes, divisors: str) -> Floats:
        """`divisors` names a tensor, which a file may lack."""
        with np.errstate(all="ignore"):
            frequencies = _frequencies(self.base, self.width)
            if self.factor and self.scaling != "none":
                slowed = self._yarn_shares(sizes.context) if self.scaling == "yarn" else 1
                frequencies /= self.factor / (slowed + (1 - slowed) * self.factor)
            if divisors in g.tensors:
                frequencies /= floats(g.tensors[divisors])[0]
        if not np.isfinite(frequencies).all():
            raise ValueError(f"the rope base, factor or {divisors} make a frequency infinite")
        # A huge divisor holds a pair still, and its tiny sines would make slow denormals.
        frequencies[np.abs(frequencies) < 1e-20] = 0
        return frequencies

    @property
    def length(self) -> float:
        """What the rotated pairs of both Q and K are multiplied by."""
        return (self.attention_factor or 1) * (self.yarn_length() if self.scaling == "yarn" else 1)

    def yarn_length(self) -> float:
        return yarn_length(self.factor or 1)

    def _yarn_shares(self, context: int) -> Floats:
        """How far each pair is slowed: not at all if it turned 32 times or more within the original
        context, wholly if at most once, and evenly by its index in between."""

        def pair_turning(times: int) -> float:
            wavelength = (self.yarn_context or context) / times
            return self.width / 2 * math.log(wavelength / math.tau, self.base)

        first, last = pair_turning(32), pair_turning(1)
        if self.yarn_rounds is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        pairs = np.arange(self.width // 2, dtype=np.float32)
        return np.clip((pairs - first) / max(last - first, 0.001), 0, 1)


class PartialRotation(Rotation):
    """Of the first `width` columns of each head."""

    is_partial = True


class SectionedRotation(PartialRotation):
    """Its pairs take turns at an image's time, height and width, which are all one in a text."""

    yarn_may_be_partial = True

    sections: Sections = key("rope.dimension_sections", absent=(0, 0, 0, 0))

    @classmethod
    def from_config(cls, config: Config, head_width: int, context: int) -> Self:
        self = super().from_config(config, head_width, context)
        given = rope_parameters(config, context).typed("mrope_section", [int]) or [11, 11, 10]
        first, second, third = [*given, 0, 0][:3]
        if not replace(self, sections=(first, second, third, 0))._turns_every_pair(head_width):
            first, second, third = ((self.width // 2 + 2 - i) // 3 for i in range(3))
        return replace(self, sections=(first, second, third, 0))

    def check(self, model: Architecture) -> None:
        super().check(model)
        if not self._turns_every_pair(model.head_width):
            raise ValueError(f"rope.dimension_sections {list(self.sections)} leave pairs unturned")

    def _turns_every_pair(self, head_width: int) -> bool:
        """In llama.cpp, which deals the pairs out over and over."""
        total = sum(self.sections)
        if min(self.sections) < 0 or not 0 < total <= head_width:
            return False
        dealt = min(total, self.width // 2)
        return all(3 * self.sections[i] + i >= dealt for i in range(3))


def rope_parameters(config: Config, context: int) -> Config:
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
    values = {ORIGINAL: context, **outer, **rope.values, **picked(config, ORIGINAL)}
    return Config(config.source, picked(config, "rope_theta") | values)


def for_layers(config: Config, kind: str, base_name: str | None, base: float) -> Config:
    """With flat rope settings: those of one type of layer, where each type has its own.

    A published config has `rope_scaling` for the full layers alone, and their base in `base_name`.
    """
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {FULL, SLIDING}:
        raise config.unsupported(
            "one rope_parameters for all layers", f"{FULL} and {SLIDING} in it"
        )
    scaling = config.section("rope_scaling").values if kind == FULL else {}
    if "type" in scaling and "rope_type" not in scaling:
        cause = "rope_scaling has a type, which transformers passes over in this family"
        raise Error(cause, "call it rope_type", file=config.source)
    base = config.not_null(base_name, float, base) if base_name else base
    own = {"rope_theta": base, **by_kind.section(kind).values, **scaling}
    flat = {"rope_parameters": None, "rope_scaling": own, "rope_theta": None}
    return Config(config.source, {k: v for k, v in config.values.items() if k != ORIGINAL} | flat)


def _factor(rope: Config, default: float | None = None) -> float:
    if not 1e-30 < (factor := rope.get("factor", float, default)) < 1e30:
        raise ValueError(f"the rope factor is {factor}")
    return factor


def _yarn_fields(rope: Config, context: int) -> dict[str, Any]:
    """llama.cpp reads no keys for the betas, so they must be as it assumes."""
    original = rope.get(ORIGINAL, int)
    factor = _factor(rope, context / original)
    rope.require("beta_fast", [32])
    rope.require("beta_slow", [1])
    length, scales = (
        yarn_length(factor),
        [rope.optional(n, float) for n in ("mscale", "mscale_all_dim")],
    )
    if scales[0] and scales[1]:
        length = yarn_length(factor, scales[0]) / yarn_length(factor, scales[1])
    ratio = rope.get("attention_factor", float, length) / yarn_length(factor)
    return {
        "factor": factor,
        "yarn_context": original,
        "yarn_rounds": None if rope.not_null("truncate", bool, True) else False,
        "attention_factor": None if math.isclose(ratio, 1, rel_tol=1e-5) else ratio,
    }


def yarn_length(factor: float, mscale: float = 1) -> float:
    return 1 + 0.1 * mscale * math.log(max(1, factor))


def _frequencies(base: float, width: int) -> Floats:
    return (base ** -(np.arange(0, width, 2) / width)).astype(np.float32)


def _llama3_divisors(rope: Config, base: float, width: int) -> tuple[float, ...]:
    """1 for pairs that turn often within the original context, `factor` for those that do not."""
    if width > 1 << 16:  # nothing has bounded it yet
        raise ValueError(f"a head has {width} columns")
    low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    if not low <= high:
        raise ValueError("low_freq_factor is above high_freq_factor")
    context = rope.get(ORIGINAL, int)
    with np.errstate(all="ignore"):
        turns = context * _frequencies(base, width).astype(np.float64) / (2 * np.pi)
    if not np.isfinite(turns).all():
        raise ValueError("the rope base makes a frequency infinite")
    unscaled = np.interp(turns, [low, high], [0, 1])
    return tuple(1 / ((1 - unscaled) / _factor(rope) + unscaled))
