"""GGUF's metadata value types, and checked access to keys that came from a file."""

import numbers
from typing import Any, TypeVar

import numpy as np

from ggufsmith.container.weights import Weights
from ggufsmith.errors import Error

MAGIC = b"GGUF"
ALIGNMENT, DEFAULT_ALIGNMENT = "general.alignment", 32
STRING, ARRAY = 8, 9
NUMBER_TYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {
        0: "<u1", 1: "<i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?",
        10: "<u8", 11: "<i8", 12: "<f8",
    }.items()
}  # fmt: skip
PLAIN_NUMBERS = {bool: np.bool_, int: np.uint32, float: np.float32}  # how Python's own are stored

T = TypeVar("T", int, float, bool, str)
_ACCEPTED = {int: numbers.Integral, float: numbers.Real, bool: (bool, np.bool_), str: str}


def scalar(weights: Weights, key: str, kind: type[T]) -> T | None:
    """The key's value as a plain `kind`, or None if it is absent."""
    value = weights.metadata.get(key)
    if value is None:
        return None
    if not isinstance(value, _ACCEPTED[kind]):  # type: ignore[arg-type]
        raise Error(f"the key {key} is no {kind.__name__}", "convert it again", file=weights.source)
    return kind(value)
