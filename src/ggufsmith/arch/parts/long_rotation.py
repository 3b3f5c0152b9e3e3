"""LongRoPE: one set of divisors for a text within the original context, and one for a longer."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from ggufsmith.arch.base import Architecture, Departure, Sizes
from ggufsmith.arch.config import Config
from ggufsmith.arch.parts.rotation import ORIGINAL, PartialRotation
from ggufsmith.arch.table import Row
from ggufsmith.arch.transforms import constant
from ggufsmith.graph import Tracer, Value, ops

_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"


class LongRotation(PartialRotation):
    long_divisors: tuple[float, ...] = ()
    short_divisors: tuple[float, ...] = ()

    def scaled(self, kind: str, rope: Config, context: int) -> Self:
        if kind == "default":
            return self
        if kind not in ("longrope", "su", "yarn"):  # all one to transformers, in this family
            raise rope.unsupported(f"rope_type {kind!r:.60} in rope_scaling", "longrope or default")
        original = rope.get(ORIGINAL, int)
        growth = max(1, rope.get("factor", float, context / original))
        usual = math.sqrt(1 + math.log(growth) / math.log(original))
        return replace(
            self,
            yarn_context=original,
            attention_factor=rope.get("attention_factor", float, usual),
            long_divisors=self._divisors(rope, "long_factor"),
            short_divisors=self._divisors(rope, "short_factor"),
        )

    def departures(self, model: Architecture) -> Iterator[Departure]:
        # Other converters give every file an original context, and LongRoPE alone the factor.
        if self.attention_factor and self.yarn_context and self.yarn_context < model.context:
            what = (
                f"rotates every text as a long one when its context is over {self.yarn_context:,} "
                "tokens, so run shorter texts within that"
            )
            all_long = {"rope.scaling.original_context_length": 1}
            yield Departure(what, "1.3 on a small random model", all_long)

    def rows(self) -> Iterator[Row]:
        for name, values in (_LONG, self.long_divisors), (_SHORT, self.short_divisors):
            yield Row(name, (), (self.width // 2,), constant(np.array(values)), when=bool(values))

    def rotate(self, g: Tracer, q: Value, k: Value, sizes: Sizes, interleaved: bool) -> list[Value]:
        short = self.rotate_by(g, q, k, sizes, interleaved, _SHORT)
        if not g.tensors.keys() & {_LONG, _SHORT}:
            return short
        long, limit = self.rotate_by(g, q, k, sizes, interleaved, _LONG), self.yarn_context

        def whichever_applies(if_short: Value, if_long: Value) -> Value:
            cases = (if_short, False), (if_long, True)
            return g.add(
                *(
                    g.scale_rows(x, ops.TextIs, limit or sizes.context, longer)
                    for x, longer in cases
                )
            )

        return list(map(whichever_applies, short, long))

    def _divisors(self, rope: Config, name: str) -> tuple[float, ...]:
        values = rope.typed(name, [float]) or ()
        if len(values) != self.width // 2 or not all(value > 1e-30 for value in values):
            raise ValueError(
                f"{name} is not {self.width // 2} numbers above 0, one for each pair that "
                "head_dim, or hidden_size over num_attention_heads, and partial_rotary_factor make"
            )
        return tuple(values)
