"""Hyperparameters as dataclass fields that know their GGUF keys, read and written from there."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, field, fields
from types import SimpleNamespace, UnionType
from typing import Any, get_args

import numpy as np

from ggufsmith.container.values import scalar
from ggufsmith.container.weights import Metadata, Weights
from ggufsmith.errors import Error

PerLayer = tuple[int, ...]  # stored as one number when all layers agree
MOST_LAYERS = 1024


def key(
    *names: str,
    absent: Any | Callable[[Any], Any] = MISSING,
    formerly: str = "",
    expected: bool = False,
) -> Any:
    """A field that is stored as `{architecture}.{name}`, under each of `names`.

    Its annotation gives the type: int, float, bool, str, one of those or None, or PerLayer.
    `absent` is what a file without the key means: a value, or a function of the earlier fields.
    `formerly` is the name in old files, which is only read.
    A file that lacks an `expected` key is outdated, and its user is told what was assumed.
    A field declared without `key` only steers conversion, and has its default in a loaded file.
    """
    default = MISSING if callable(absent) else absent
    facts = {"keys": names, "absent": absent, "formerly": formerly, "expected": expected}
    return field(default=default, metadata=facts)


def write_keys(hyperparameters: Any, prefix: str) -> Metadata:
    metadata: Metadata = {}
    for declared in _stored_fields(hyperparameters):
        value = getattr(hyperparameters, declared.name)
        if declared.type == PerLayer:
            value = value[0] if len(set(value)) == 1 else np.array(value, np.int32)
        elif value is not None:
            value = _kind(declared)(value)
        if value is not None:
            metadata |= {f"{prefix}.{name}": value for name in declared.metadata["keys"]}
    return metadata


def read_keys(cls: type, prefix: str, weights: Weights) -> dict[str, Any]:
    """The arguments of `cls`, whose first stored field is `layers`."""
    values: dict[str, Any] = {}
    for declared in _stored_fields(cls):
        names = [f"{prefix}.{name}" for name in declared.metadata["keys"]]
        if declared.metadata["formerly"] and names[0] not in weights.metadata:
            names = [f"{prefix}.{declared.metadata['formerly']}"]
        if declared.type == PerLayer:
            found = {_per_layer(weights, name, values["layers"]) for name in names} - {None}
        else:
            found = {scalar(weights, name, _kind(declared)) for name in names} - {None}
        absent = declared.metadata["absent"]
        if len(found) > 1:
            raise ValueError(f"{' and '.join(names)} differ")
        if found:
            values[declared.name] = found.pop()
        elif absent is MISSING:
            raise Error(
                f"the key {names[0]} is missing", "convert the model again", file=weights.source
            )
        else:
            values[declared.name] = (
                absent(SimpleNamespace(**values)) if callable(absent) else absent
            )
    return values


def assumed_keys(hyperparameters: Any, prefix: str, weights: Weights) -> Iterator[tuple[str, Any]]:
    """Each expected key that the file lacks, with the value that stands in for it."""
    for declared in _stored_fields(hyperparameters):
        name = f"{prefix}.{declared.metadata['keys'][0]}"
        if declared.metadata["expected"] and name not in weights.metadata:
            yield name, getattr(hyperparameters, declared.name)


def per_layer(value: int, layers: int) -> PerLayer:
    if not 1 <= layers <= MOST_LAYERS:
        raise ValueError(f"it has {layers} layers, not 1 to {MOST_LAYERS}")
    return (value,) * layers


def _stored_fields(hyperparameters: Any) -> Iterator[Field[Any]]:
    return (declared for declared in fields(hyperparameters) if "keys" in declared.metadata)


def _kind(declared: Field[Any]) -> Any:
    return get_args(declared.type)[0] if isinstance(declared.type, UnionType) else declared.type


def _per_layer(weights: Weights, name: str, layers: int) -> PerLayer | None:
    value = weights.metadata.get(name)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        if not 0 < len(value) == layers:
            raise ValueError(f"{name} has {len(value)} values for {layers} layers")
        return tuple(value.tolist())
    number = scalar(weights, name, int)
    return None if number is None else per_layer(number, layers)
