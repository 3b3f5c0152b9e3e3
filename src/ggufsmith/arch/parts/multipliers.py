"""The four factors of Granite's models."""

from typing import Self

from ggufsmith.arch.base import Architecture, KeyGroup
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key

_SETTINGS = {
    "embedding": "embedding_multiplier",
    "residual": "residual_multiplier",
    "attention": "attention_multiplier",
    "logits": "logits_scaling",
}


class Multipliers(KeyGroup):
    """As in llama.cpp, 0 stands for none of the first three."""

    embedding: float = key("embedding_scale", absent=0.0)
    residual: float = key("residual_scale", absent=0.0)  # of each branch
    attention: float = key("attention.scale", absent=0.0)  # in the place of 1 / sqrt(head width)
    logits: float = key("logit_scale")  # divides

    @classmethod
    def from_config(cls, config: Config) -> Self:
        values = {field: config.not_null(name, float, 1.0) for field, name in _SETTINGS.items()}
        for field, value in values.items():
            if not value > 1e-30:
                raise ValueError(f"{_SETTINGS[field]} is {value}")
        return cls(**values)

    def check(self, model: Architecture) -> None:
        if self.logits < 1e-30:
            raise ValueError("logit_scale is 0")
