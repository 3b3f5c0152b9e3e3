"""How an embedder makes one vector of a text, and the keys that say so."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ggufsmith.container import Metadata, Weights, scalar
from ggufsmith.errors import Error

POOLED_BY = "ggufsmith_pooling"  # our own setting in a config: a key of POOLINGS
POOLINGS = {"mean": 1, "cls": 2, "last": 3}  # the values of llama.cpp's `pooling_type`
_RANK = 4

# What sentence-transformers does and the standard keys cannot say; llama.cpp ignores these.
_OWN = "ggufsmith.embedding."
OWN_VERSION, _VERSION = _OWN + "version", 1
_NORMALIZED, _MAX_TOKENS = _OWN + "normalized", _OWN + "max_tokens"
_PROMPT, _DEFAULT_PROMPT = _OWN + "prompt.", _OWN + "default_prompt"


def pooling_name(pooling_type: int | None) -> str | None:
    """None for a model that pools nothing. Raises ValueError for a type that we lack."""
    if pooling_type and pooling_type not in POOLINGS.values():
        kind = ", a reranker's," if pooling_type == _RANK else ""
        raise ValueError(f"pooling_type {pooling_type}{kind} is not implemented")
    return next((name for name, type in POOLINGS.items() if type == pooling_type), None)


@dataclass(frozen=True)
class Embedder:
    """The defaults are what llama.cpp's tools do, and so what another converter's file means."""

    pooling: str  # a key of POOLINGS
    normalized: bool = True
    max_tokens: int | None = None  # a longer text is cut; None for the model's context
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; one goes before a text
    default_prompt: str | None = None  # its name

    def limit(self, context: int) -> int:
        """The most tokens of a text, in a model that was trained on `context`."""
        return min(context, self.max_tokens or context)

    def metadata(self) -> Metadata:
        """All but the pooling, which is the architecture's to write."""
        optional = {_MAX_TOKENS: self.max_tokens, _DEFAULT_PROMPT: self.default_prompt}
        return {
            OWN_VERSION: _VERSION,
            _NORMALIZED: self.normalized,
            **{key: value for key, value in optional.items() if value is not None},
            **{_PROMPT + name: text for name, text in self.prompts.items()},
        }

    @classmethod
    def read(cls, pooling: str, weights: Weights) -> Self:
        if (scalar(weights, OWN_VERSION, int) or 0) > _VERSION:
            raise Error("its embedding keys are too new", "update ggufsmith", file=weights.source)
        prompts = {
            key.removeprefix(_PROMPT): scalar(weights, key, str) or ""
            for key in weights.metadata
            if key.startswith(_PROMPT)
        }
        most, default = scalar(weights, _MAX_TOKENS, int), scalar(weights, _DEFAULT_PROMPT, str)
        for key, is_damaged in (
            (_MAX_TOKENS, most is not None and most < 1),
            (_DEFAULT_PROMPT, default is not None and default not in prompts),
        ):
            if is_damaged:
                cause = f"the key {key} cannot be {weights.metadata[key]!s:.40}"
                raise Error(cause, "convert the model again", file=weights.source)
        normalized = scalar(weights, _NORMALIZED, bool) is not False
        return cls(pooling, normalized, most, prompts, default)
