"""Sliding windows: in every layer, or in all but each n-th."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from ggufsmith.arch.base import Architecture, Departure, KeyGroup
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import MOST_LAYERS, key
from ggufsmith.container import Weights, scalar
from ggufsmith.errors import Error

FULL, SLIDING = "full_attention", "sliding_attention"
SIZE, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


class Window(KeyGroup):
    """Of every layer, in a family that llama.cpp runs without it."""

    size: int | None = key(SIZE, absent=None)  # 0 is none too

    @classmethod
    def from_config(cls, config: Config, layers: int, context: int) -> Self:
        if len(set(sliding_layers(config, layers, lambda _: False))) > 1:
            raise config.unsupported("a mixed layer_types", "the window in all layers or in none")
        if (size := window_within(config, context)) == 0:
            raise ValueError("sliding_window is 0")
        return cls(size=size)

    def departures(self, model: Architecture) -> Iterator[Departure]:
        if self.size and self.size < model.context:
            what = f"ignores the window, so it departs in texts of over {self.size:,} tokens"
            yield Departure(what, "1.6 on a small random model, at six windows", {SIZE: None})


class Windows(KeyGroup):
    """The last layer of every `period` sees the whole text, and the others slide. With 0, all do.

    A family's subclass says which period a file without that key has.
    """

    usual_period: ClassVar[int]

    size: int | None = key(SIZE, absent=None)  # 0 is none too
    period: int | None = key(PATTERN, absent=None)

    @classmethod
    def from_config(
        cls, config: Config, layers: int, context: int, period: int | None = None
    ) -> Self:
        """`period` is the config's, if it has another than the usual one."""
        given = cls.usual_period if period is None else period
        slides = sliding_layers(config, layers, lambda i: _slides(i, given))
        if (period := _period(slides, cls.usual_period)) is None:
            instead = "full attention in every n-th layer"
            raise config.unsupported("an irregular layer_types", instead)
        if not any(slides):
            return cls.none(context)
        if (size := config.get("sliding_window", int, context)) == 0:
            raise ValueError("sliding_window is 0")
        return cls(size=size, period=period)

    @classmethod
    def none(cls, context: int) -> Self:
        return cls()

    @classmethod
    def read_keys(cls, prefix: str, weights: Weights, **outer: Any) -> Self:
        """llama.cpp also takes a flag for each layer as the pattern, and heads of another width
        for the layers that slide."""
        name, metadata = f"{prefix}.{PATTERN}", weights.metadata
        if isinstance(flags := metadata.get(name), np.ndarray):
            layers = min(outer["layers"], MOST_LAYERS)
            period = _period(list(flags[:layers] != 0), cls.usual_period)
            if period is None or len(flags) < layers:
                raise ValueError(f"an irregular {name} is not implemented")
            weights = replace(weights, metadata=metadata | {name: period})
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            if scalar(weights, f"{prefix}.{name}_swa", int) not in (None, outer["head_width"]):
                raise ValueError(f"a {prefix}.{name}_swa of its own is not implemented")
        return super().read_keys(prefix, weights, **outer)

    def of(self, layer: int) -> int | None:
        period = self.usual_period if self.period is None else self.period
        return self.size if self.size and _slides(layer, period) else None

    def obstacle(self, model: Architecture) -> str | None:
        if self.size and len({self.of(layer) for layer in range(model.layers)}) == 1:
            return f"its {model.name} needs both sliding and full layers"
        return None


class AlternatingWindows(Windows):
    """Of a family in which llama.cpp always has some layers slide, with one rotation for all."""

    usual_period = 2

    size: int = key(SIZE)
    rope_base: float | None = key("rope.freq_base_swa", absent=None)

    @classmethod
    def none(cls, context: int) -> Self:
        return cls(size=context, period=2)

    @classmethod
    def read_keys(cls, prefix: str, weights: Weights, **outer: Any) -> Self:
        self = super().read_keys(prefix, weights, **outer)
        if self.rope_base not in (None, outer["rope"].base):
            raise ValueError("a rope.freq_base_swa of its own is not implemented")
        return self


def _slides(layer: int, period: int) -> bool:
    return period == 0 or layer % period < period - 1


def _period(slides: list[bool], usual: int) -> int | None:
    periods = (usual, *range(len(slides) + 1))
    return next((n for n in periods if all(_slides(i, n) == s for i, s in enumerate(slides))), None)


def sliding_layers(config: Config, layers: int, default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer has a window. Adding or pruning layers leaves `layer_types` as it was,
    and layer i goes by its item i."""
    if (kinds := config.typed("layer_types", [str])) is None:
        return [default(i) for i in range(layers)]
    kinds = kinds[:layers]
    for kind in kinds:
        if kind not in (FULL, SLIDING, "attention"):  # the last is an old name of the first
            raise config.unsupported(f"{kind!r:.60} in layer_types", f"{FULL} or {SLIDING}")
    if SLIDING in kinds and config.values.get("sliding_window") is None:
        raise Error(
            "layer_types has sliding layers, and sliding_window is not set",
            f"set it, or make them all {FULL}",
            file=config.source,
        )
    if len(kinds) < layers and SLIDING in kinds:
        raise Error(
            f"layer_types has {len(kinds)} items for {layers} layers",
            "give it one for each layer",
            file=config.source,
        )
    return [kind == SLIDING for kind in kinds] + [False] * (layers - len(kinds))


def window_within(config: Config, context: int) -> int | None:
    """`sliding_window`, unless every text fits in it."""
    window = config.optional("sliding_window", int)
    return window if window is not None and window < context else None
