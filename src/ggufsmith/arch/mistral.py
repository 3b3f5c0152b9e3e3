"""Mistral: a Llama that may attend through a sliding window, as v0.1 does.

llama.cpp runs it as `llama`, which has no window. The two agree while a text fits in the window,
so that is all the context that the stock form declares.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ggufsmith.arch.base import Architecture
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.llama import Llama
from ggufsmith.graph.ops import Value
from ggufsmith.graph.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class Mistral(Llama):
    name = "mistral"
    checkpoint_classes = ("MistralForCausalLM",)
    model_types = ("mistral",)
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    window: int | None = key("attention.sliding_window", absent=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window == 0:
            raise ValueError("the sliding window is 0")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require("layer_types", [None])
        llama, window = super().from_config(config), config.optional("sliding_window", int)
        return llama if window is None or window >= llama.context else replace(llama, window=window)

    def attend(self, g: Tracer, x: Value, blk: str, window: int | None = None) -> Value:
        return super().attend(g, x, blk, self.window)

    def stock_form(self) -> Architecture:
        return replace(MistralAsLlama(**vars(self)), context=self.window or self.context)

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        return None if self.stands_for else "it has no mistral; convert with --layout stock"


class MistralAsLlama(Mistral):
    name = "llama"
    stands_for = "mistral"

    def stock_caveat(self) -> str | None:
        if self.window is None:
            return None
        return (
            f"has no sliding window for this model, so the file's context is the window's "
            f"{self.window:,} tokens; with --layout native, ggufsmith runs the whole context"
        )
