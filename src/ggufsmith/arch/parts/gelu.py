"""Which of GELU's two forms a model has. llama.cpp has only the one with tanh."""

from collections.abc import Iterator
from typing import Self

from ggufsmith.arch.base import Architecture, Departure, KeyGroup
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.graph.ops import Activation

# transformers' names.
_WITH_ERF = ("gelu", "gelu_python")
GELUS = (
    *("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    *_WITH_ERF,
)
GELU_KEY = "feed_forward.gelu_with_erf"


class Gelu(KeyGroup):
    with_erf: bool | None = key(GELU_KEY, absent=None)

    @classmethod
    def from_config(cls, config: Config, name: str, *others: str) -> Self:
        """`name` is the setting's, and `others` are the values that it may have besides."""
        config.require(name, [*others, *GELUS])
        return cls(with_erf=config.values.get(name) in _WITH_ERF or None)

    @property
    def function(self) -> Activation:
        return "gelu_erf" if self.with_erf else "gelu"

    def departures(self, model: Architecture) -> Iterator[Departure]:
        if self.with_erf:
            yield Departure("computes GELU with tanh", "2e-6 on Pythia-160m", {GELU_KEY: None})
