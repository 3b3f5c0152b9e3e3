"""Hyperparameters as dataclass fields that know their GGUF keys, read and written from there."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from types import SimpleNamespace, UnionType
from typing import Any, ClassVar, Self, dataclass_transform, get_args

import numpy as np

from ggufsmith.container import Metadata, Weights, scalar
from ggufsmith.container.values import is_same_value
from ggufsmith.errors import Error

PerLayer = tuple[int, ...]  # stored as one number when all layers agree
Flags = tuple[bool, ...]  # one for each layer, and always stored so
Sections = tuple[int, int, int, int]
MOST_LAYERS = 1024


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True)
class Hyperparameters:
    """Each subclass is a frozen dataclass. A field is a `key`, a plain value, or a nested group."""

    # Keys that llama.cpp obeys and we do not, each with the value that changes nothing. A subclass
    # adds to its parent's.
    neutral_keys: ClassVar[Mapping[str, float]] = {}

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def flattened(self) -> Iterator[tuple[str, Field[Any], Any]]:
        """Each field's name, declaration and value; in the place of a group, its own fields."""
        for declared in fields(self):
            if isinstance(value := getattr(self, declared.name), Hyperparameters):
                yield from ((f"{declared.name}_{n}", f, v) for n, f, v in value.flattened())
            else:
                yield declared.name, declared, value

    def write_keys(self, prefix: str) -> Metadata:
        metadata: Metadata = {}
        for declared, value in self._stored():
            if declared.type == PerLayer:
                value = value[0] if len(set(value)) == 1 else np.array(value, np.int32)
            elif declared.type in (Flags, Sections):
                value = np.array(value, bool if declared.type == Flags else np.int32)
            elif value is not None:
                value = _kind(declared)(value)
            if value is not None:
                metadata |= {f"{prefix}.{name}": value for name in declared.metadata["keys"]}
        return metadata

    @classmethod
    def read_keys(cls, prefix: str, weights: Weights, **outer: Any) -> Self:
        """`outer` are the earlier fields of a group's owner. The very first is `layers`."""
        neutrals = ChainMap(*(vars(base).get("neutral_keys", {}) for base in cls.mro()))
        for name, neutral in neutrals.items():
            if not is_same_value(weights.metadata.get(f"{prefix}.{name}", neutral), neutral):
                raise ValueError(f"{prefix}.{name} is not implemented")
        values: dict[str, Any] = {}
        for declared in fields(cls):
            earlier = outer | values
            if Hyperparameters in getattr(declared.type, "__mro__", ()):
                values[declared.name] = _kind(declared).read_keys(prefix, weights, **earlier)
            if "keys" not in declared.metadata:
                continue
            names = [f"{prefix}.{name}" for name in declared.metadata["keys"]]
            if declared.metadata["formerly"] and names[0] not in weights.metadata:
                names = [f"{prefix}.{declared.metadata['formerly']}"]
            found = {_read(weights, name, declared, earlier) for name in names} - {None}
            absent = declared.metadata["absent"]
            if len(found) > 1:
                raise ValueError(f"{' and '.join(names)} differ")
            if found:
                values[declared.name] = found.pop()
            elif absent is MISSING:
                cause = f"the key {names[0]} is missing"
                raise Error(cause, "convert the model again", file=weights.source)
            else:
                value = absent(SimpleNamespace(**earlier)) if callable(absent) else absent
                values[declared.name] = value
        return cls(**values)

    def assumed_keys(self, prefix: str, weights: Weights) -> Iterator[tuple[str, Any]]:
        """Each expected key that the file lacks, with the value that stands in for it."""
        for declared, value in self._stored():
            name = f"{prefix}.{declared.metadata['keys'][0]}"
            if declared.metadata["expected"] and name not in weights.metadata:
                yield name, value

    def _stored(self) -> list[tuple[Field[Any], Any]]:
        return [(f, value) for _, f, value in self.flattened() if "keys" in f.metadata]


def key(
    *names: str,
    absent: Any | Callable[[Any], Any] = MISSING,
    formerly: str = "",
    expected: bool = False,
) -> Any:
    """A field that is stored as `{architecture}.{name}`, under each of `names`.

    Its annotation gives the type: int, float, bool, str, one of those or None, PerLayer, Flags or
    Sections.
    `absent` is what a file without the key means: a value, or a function of the earlier fields.
    `formerly` is the name in old files, which is only read.
    A file that lacks an `expected` key is outdated, and its user is told what was assumed.
    A plain field only steers conversion, and has its default in a loaded file.
    """
    default = MISSING if callable(absent) else absent
    facts = {"keys": names, "absent": absent, "formerly": formerly, "expected": expected}
    return field(default=default, metadata=facts)


def per_layer(value: int, layers: int) -> PerLayer:
    if not 1 <= layers <= MOST_LAYERS:
        raise ValueError(f"it has {layers} layers, not 1 to {MOST_LAYERS}")
    return (value,) * layers


def _kind(declared: Field[Any]) -> Any:
    return get_args(declared.type)[0] if isinstance(declared.type, UnionType) else declared.type


def _read(weights: Weights, name: str, declared: Field[Any], earlier: Mapping[str, Any]) -> Any:
    if declared.type not in (PerLayer, Flags, Sections):
        return scalar(weights, name, _kind(declared))
    count, what = (4, "sections") if declared.type == Sections else (earlier["layers"], "layers")
    value, kind = weights.metadata.get(name), bool if declared.type == Flags else int
    if isinstance(value, np.ndarray) and value.dtype.kind in ("biu" if kind is bool else "iu"):
        if not 0 < len(value) == count:
            raise ValueError(f"{name} has {len(value)} values for {count} {what}")
        return tuple(map(kind, value.tolist()))
    if value is not None and declared.type != PerLayer:
        raise ValueError(f"{name} is no list of {count} values")
    number = scalar(weights, name, int)
    return None if number is None else per_layer(number, count)
