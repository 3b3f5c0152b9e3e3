"""GGUF's metadata values: their types, their bytes, and checked access to those from a file."""

import numbers
import struct
from typing import Any, TypeVar

import numpy as np

from ggufsmith.container.weights import Metadata, Weights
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
_NUMBER_CODES = {dtype: code for code, dtype in NUMBER_TYPES.items()}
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


def is_same_value(first: Any, second: Any) -> bool:
    """Of any two types. Given a bare string and a number, numpy 2.0 raises."""
    return np.array_equal([first], [second])


def alignment_of(metadata: Metadata) -> int:
    return int(metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT))


def packed_string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _packed_strings(texts: list[str]) -> bytes:
    """A vocabulary is too long for a call and an object for each string."""
    packed = bytearray(struct.pack("<IIQ", ARRAY, STRING, len(texts)))
    length = struct.Struct("<Q").pack
    for text in texts:
        data = text.encode("utf-8", "surrogateescape")
        packed += length(len(data))
        packed += data
    return bytes(packed)


def packed_value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + packed_string(value)
    if isinstance(value, list):
        return _packed_strings(value)
    array = np.asarray(value, PLAIN_NUMBERS.get(type(value)))
    code = _NUMBER_CODES[array.dtype]
    if array.ndim == 0:
        return struct.pack("<I", code) + array.tobytes()
    return struct.pack("<IIQ", ARRAY, code, len(array)) + array.tobytes()
