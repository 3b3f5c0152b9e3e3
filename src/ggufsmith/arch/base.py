"""What every architecture has. An instance is one model's hyperparameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import PerLayer, key, write_keys
from ggufsmith.arch.table import Row
from ggufsmith.container.weights import Metadata
from ggufsmith.graph.ops import Value
from ggufsmith.graph.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    name: ClassVar[str]  # general.architecture, and the prefix of its keys
    checkpoint_classes: ClassVar[tuple[str, ...]] = ()  # config.json's `architectures`
    model_types: ClassVar[tuple[str, ...]] = ()  # its `model_type`, where it names no class
    leftovers: ClassVar[tuple[str, ...]] = ()  # endings of checkpoint tensors that are no weights

    layers: int = key("block_count")
    context: int = key("context_length")
    width: int = key("embedding_length")
    ffn_widths: PerLayer = key("feed_forward_length")
    heads: PerLayer = key("attention.head_count")
    kv_heads: PerLayer = key("attention.head_count_kv", absent=lambda a: a.heads)
    head_width: int = key(
        "attention.key_length",
        "attention.value_length",
        absent=lambda a: a.width // max(1, *a.heads),
    )

    def __post_init__(self) -> None:
        """Raise ValueError for numbers that make no model, whether from a config or a file."""
        sizes = (self.context, self.width, self.head_width)
        counts = (*self.ffn_widths, *self.heads, *self.kv_heads)
        if min(sizes) < 1 or min(counts) < 0 or max(*sizes, *counts) >= 1 << 31:
            raise ValueError("a size or a count is out of range")
        for heads, kv_heads in zip(self.heads, self.kv_heads, strict=True):
            if kv_heads and (heads < kv_heads or heads % kv_heads):
                raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads")

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config) -> Self: ...

    @abstractmethod
    def table(self) -> Iterator[Row]:
        """Every tensor that a file may hold, in file order."""

    @abstractmethod
    def forward(self, g: Tracer) -> Value:
        """Trace the logits, tapping "embedding" and each layer's output as "blk.N"."""

    def metadata(self) -> Metadata:
        return {"general.architecture": self.name} | write_keys(self, self.name)
