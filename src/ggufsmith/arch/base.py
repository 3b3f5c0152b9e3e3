"""What every architecture has, and what every part of one has."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import MOST_LAYERS, Hyperparameters, PerLayer, key
from ggufsmith.arch.table import Row
from ggufsmith.container import Metadata, Tensor
from ggufsmith.graph import Tracer, Value

TRUE_ARCHITECTURE = "ggufsmith.architecture"  # the key of a file that goes by another's name


@dataclass_transform(frozen_default=True)
class Part(ABC):
    """A piece of a model: its tensors and its mathematics. Each subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def rows(self) -> Iterable[Row]:
        """Inside a layer, both of a row's names leave the layer's prefix out."""
        return ()

    @abstractmethod
    def forward(self, g: Tracer, x: Value) -> Value: ...


class Sizes(NamedTuple):
    """One layer's."""

    context: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_width: int


class Departure(NamedTuple):
    """Something of the model that its file holds, and that llama.cpp passes over."""

    what: str  # goes on from "llama.cpp"
    size: str  # as measured; the tests do so again on the random models
    keys: Mapping[str, Any]  # with these values, or None for no key, we compute what it does


class KeyGroup(Hyperparameters):
    """Hyperparameters that several families have as one field, such as a rotation."""

    def check(self, model: "Architecture") -> None:
        """Raise ValueError if they do not fit the model."""

    def omission(self, model: "Architecture") -> str | None:
        """What the checkpoint has that no file can hold, and when that matters."""
        return None

    def departures(self, model: "Architecture") -> Iterable[Departure]:
        return ()


class Architecture(Hyperparameters, ABC):
    """A subclass is a family, and an instance is one model's hyperparameters."""

    name: ClassVar[str]  # general.architecture, and the prefix of its keys
    stands_for: ClassVar[str | None] = None  # the true architecture, if `name` is borrowed
    checkpoint_classes: ClassVar[tuple[str, ...]] = ()  # config.json's `architectures`
    model_types: ClassVar[tuple[str, ...]] = ()  # its `model_type`, which decides
    own_code: ClassVar[bool] = False  # transformers has no such type, so the class decides
    tokenizer_class: ClassVar[str] = ""  # the one that transformers picks for those types
    # Endings of checkpoint tensors that are no weights.
    leftovers: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    config_defaults: ClassVar[Mapping[str, Any]] = {}  # transformers', for settings left out
    config_aliases: ClassVar[Mapping[str, str]] = {}  # its `attribute_map`; an alias wins
    per_layer_settings: ClassVar[tuple[str, ...]] = ()  # which it reads from `per_layer_config`
    is_hybrid: ClassVar[bool] = False  # `layer_types` names recurrent layers, and no windows
    has_experts: ClassVar[bool] = False
    can_embed: ClassVar[bool] = False  # it reads a pooling, and then has no head
    is_causal: ClassVar[bool] = True
    uniform: ClassVar[bool] = True  # every layer has the same heads and feed-forward width
    same_matrices_as: ClassVar[tuple[str, ...]] = ()  # other names, whose adapter files fit it
    # Fields that no key holds, since converting multiplies them into the tensors of this name.
    folded: ClassVar[Mapping[str, str]] = {}
    neutral_keys: ClassVar[Mapping[str, float]] = {
        "attention.causal": True,
        "nextn_predict_layers": 0,
    }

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
    tied: bool = False  # the checkpoint's head is its embedding
    left_out: tuple[str, ...] = ()  # what the config has, and transformers too passes over

    def __post_init__(self) -> None:
        """Raise ValueError for numbers that make no model, whether from a config or a file."""
        for name, _, value in self.flattened():
            for number in value if isinstance(value, tuple) else [value]:
                most = 3.4e38 if isinstance(number, float) else 1 << 31  # C's float and int
                if isinstance(number, int | float) and not 0 <= number < most:
                    raise ValueError(f"{name} is {number}")
        counts = (self.ffn_widths, self.heads, self.kv_heads)
        if self.layers > MOST_LAYERS or any(len(count) != self.layers for count in counts):
            raise ValueError(f"the heads and widths are not those of {self.layers} layers")
        if 0 in (self.layers, self.context, self.width, self.head_width):
            raise ValueError("a size is 0")
        if self.uniform and any(len(set(count)) > 1 or 0 in count for count in counts):
            raise ValueError("every layer must have the same heads and widths, and none of 0")
        for heads, kv_heads in zip(self.heads, self.kv_heads, strict=True):
            if kv_heads and (heads < kv_heads or heads % kv_heads):
                raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads")
        for group in self._groups():
            group.check(self)

    @property
    def pooling(self) -> str | None:
        """An embedder's, whose graph ends with the last hidden states and not with logits."""
        return None

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config) -> "Architecture": ...

    @abstractmethod
    def parts(self) -> Part:
        """The whole model, as a `Decoder`."""

    def assembled(self) -> Self:
        """Itself, once its parts have been made, whose arithmetic may fail on odd numbers."""
        self.parts()
        return self

    def table(self) -> Iterable[Row]:
        """Every tensor that a file may hold, in file order."""
        return self.parts().rows()

    def written_rows(self) -> dict[str, Row]:
        """Those that converting this model writes, by name."""
        return {row.name: row for row in self.table() if row.when is not False}

    def passes_over(self, name: str) -> bool:
        """Whether a checkpoint or a file may hold this tensor, which nothing reads."""
        return name.endswith(self.leftovers)

    def settled(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Where several values of a tensor give one function: with those that round best.
        For a checkpoint's tensors and a file's alike, under their GGUF names."""
        return tensors

    def sizes(self, layer: int = 0) -> Sizes:
        own = self.ffn_widths[layer], self.heads[layer], self.kv_heads[layer]
        return Sizes(self.context, self.width, *own, self.head_width)

    def omission(self) -> str | None:
        found = [*(group.omission(self) for group in self._groups()), *self.left_out]
        return "; and ".join(filter(None, found)) or None

    def stock_form(self) -> "Architecture":
        """The same function in a form that llama.cpp runs, where there is one."""
        return self

    def stock_obstacle(self, tensors: Collection[str]) -> str | None:
        """Why llama.cpp cannot run a file with these tensors, if it cannot."""
        return None

    def wide_heads(self) -> str | None:
        """The obstacle of a family in which llama.cpp lets the heads share the width out."""
        if self.heads[0] * self.head_width == self.width:
            return None
        return f"its {self.name} needs heads that add up to the hidden size"

    def stock_caveat(self) -> str | None:
        """Where llama.cpp runs the file, but not quite as the model was trained."""
        found = [f"{what} (a KL divergence of {size})" for what, size, _ in self.departures()]
        if not found:
            return None
        return (
            "; and it ".join(found) + "; ggufsmith runs it exactly, and `verify` measures the gap"
        )

    def departures(self) -> list[Departure]:
        return [found for group in self._groups() for found in group.departures(self)]

    def metadata(self) -> Metadata:
        names = {"general.architecture": self.name, TRUE_ARCHITECTURE: self.stands_for}
        return {k: name for k, name in names.items() if name} | self.write_keys(self.name)

    def _groups(self) -> list[KeyGroup]:
        return [value for value in vars(self).values() if isinstance(value, KeyGroup)]
