"""Writes GGUF. The header fixes every offset, so row blocks may then arrive in any order."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.container.types import TensorType
from ggufsmith.container.values import (
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    NUMBER_TYPES,
    STRING,
    aligned,
)
from ggufsmith.container.weights import Bytes, Metadata, Tensor, Weights
from ggufsmith.files import atomic_write, explained

VERSION = 3
_NUMBER_CODES = {dtype: code for code, dtype in NUMBER_TYPES.items()}
_PLAIN_NUMBERS = {bool: np.bool_, int: np.uint32, float: np.float32}


class FileLayout:
    """The header of a file that holds these tensors in these types, and where their rows go."""

    def __init__(self, metadata: Metadata, tensors: Sequence[tuple[Tensor, TensorType]]) -> None:
        alignment = int(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
        parts = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(metadata))]
        parts += [_string(key) + _value(value) for key, value in metadata.items()]
        offsets, end = {}, 0
        for tensor, type in tensors:
            rank = len(tensor.shape)
            entry = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type.id, end)
            parts.append(_string(tensor.name) + entry)
            offsets[tensor.name] = end
            end = aligned(end + tensor.rows * type.row_bytes(tensor.width), alignment)
        self.header = b"".join(parts)
        data_start = aligned(len(self.header), alignment)
        self.offsets = {name: data_start + offset for name, offset in offsets.items()}
        self.size = data_start + end


class RowWriter:
    """Takes row blocks from any thread."""

    def __init__(self, path: Path, descriptor: int, layout: FileLayout) -> None:
        self._path, self._descriptor, self._layout = path, descriptor, layout

    def write_rows(self, name: str, start: int, rows: Bytes) -> None:
        """`rows` is C-contiguous [rows, row_bytes], in the type that the layout gave the tensor."""
        offset = self._layout.offsets[name] + start * rows.shape[1]
        left = rows.reshape(-1).data
        with explained(self._path, "write"):
            while left:
                written = os.pwrite(self._descriptor, left, offset)
                left, offset = left[written:], offset + written


@contextmanager
def create_gguf(path: Path, layout: FileLayout) -> Iterator[RowWriter]:
    """The file takes its name when the block ends, by which time every row must be written."""
    with atomic_write(path) as file:
        file.write(layout.header)
        file.truncate(layout.size)
        yield RowWriter(path, file.fileno(), layout)


def write_gguf(path: Path, weights: Weights) -> None:
    """Write keys and tensors as they are."""
    tensors = weights.tensors.values()
    with create_gguf(path, FileLayout(weights.metadata, [(t, t.type) for t in tensors])) as writer:
        for tensor in tensors:
            for start, stop in tensor.row_blocks():
                writer.write_rows(tensor.name, start, tensor.read(start, stop))


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value, _PLAIN_NUMBERS.get(type(value)))
    code = _NUMBER_CODES[numbers.dtype]
    if numbers.ndim == 0:
        return struct.pack("<I", code) + numbers.tobytes()
    return struct.pack("<IIQ", ARRAY, code, len(numbers)) + numbers.tobytes()
