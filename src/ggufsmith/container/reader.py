"""Reads a GGUF file's header. Every count and offset is checked, since C will trust them."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.container.source import SourceFile
from ggufsmith.container.types import type_with_id
from ggufsmith.container.values import (
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    NUMBER_TYPES,
    STRING,
    aligned,
    scalar,
)
from ggufsmith.container.weights import Metadata, Tensor, Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath

# Far above real models: a 262,000-token vocabulary with its merges makes a header of 16 MB.
MOST_HEADER_BYTES = 1 << 27
MOST_ENTRIES = 1 << 16  # keys, and tensors
MOST_STRINGS = 1 << 22  # in all arrays together
MOST_DIMENSIONS = 4

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


def read_gguf(path: StrPath) -> Weights:
    """Check the header and return the keys and lazy tensors; no tensor data is read."""
    file = SourceFile(Path(path))
    header = _Header(file)
    tensor_count, key_count = header.preamble()

    metadata: Metadata = {}
    for _ in range(key_count):
        key = header.string()
        if key in metadata:
            raise header.damaged(f"the key {key[:80]} appears twice")
        metadata[key] = header.value()
    tensors: dict[str, Tensor] = {}
    weights = Weights(str(path), metadata, tensors)

    alignment = scalar(weights, "general.alignment", int)
    alignment = DEFAULT_ALIGNMENT if alignment is None else alignment
    if alignment < 4 or alignment.bit_count() != 1:
        raise header.damaged(f"its alignment, {alignment}, is no power of two from 4 up")

    entries = [header.tensor_entry() for _ in range(tensor_count)]
    data_start = aligned(header.position, alignment)
    free_from = 0
    for name, shape, type_id, offset in entries:
        type = type_with_id(type_id)
        if type is None:
            raise Error(
                f"{path}: {name} has the unknown tensor type {type_id}; "
                "use another quantization of this model"
            )
        if name in tensors:
            raise header.damaged(f"the tensor {name} appears twice")
        if shape[-1] % type.block_weights:
            raise header.damaged(f"{name}'s rows of {shape[-1]} are not whole {type} blocks")
        if offset < free_from or offset % alignment:
            raise header.damaged(f"{name} overlaps another tensor or is not aligned")
        tensors[name] = file.tensor(name, shape, type, data_start + offset)
        free_from = offset + tensors[name].nbytes
    return weights


class _Header:
    """A cursor over the start of a file, which reads further ahead as it is needed."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._data = b""
        self._strings_left = MOST_STRINGS
        self.position = 0

    def damaged(self, cause: str) -> Error:
        return Error(f"{self._file.path}: damaged GGUF: {cause}; download or convert it again")

    def preamble(self) -> tuple[int, int]:
        if self._file.size < len(MAGIC) or self._take(len(MAGIC)) != MAGIC:
            raise Error(
                f"{self._file.path}: not a GGUF file; make one with `ggufsmith convert FOLDER`"
            )
        version = self._number(_U32)
        if version not in (2, 3):
            raise Error(
                f"{self._file.path}: GGUF version {version} is not supported, only little-endian "
                "2 and 3; convert the model again"
            )
        counts = self._number(_U64), self._number(_U64)
        if max(counts) > MOST_ENTRIES:
            raise self.damaged(f"it claims {max(counts):,} keys or tensors")
        return counts

    def string(self) -> str:
        # Some tools store tokens that are not UTF-8; the escapes carry them through unchanged.
        return self._take(self._number(_U64)).decode(errors="surrogateescape")

    def value(self) -> Any:
        code = self._number(_U32)
        if code == STRING:
            return self.string()
        if code != ARRAY:
            number = self._numbers(code, 1)[0]
            return bool(number) if number.dtype == np.bool_ else number
        code, count = self._number(_U32), self._number(_U64)
        return self._strings(count) if code == STRING else self._numbers(code, count)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, dimensions = self.string(), self._number(_U32)
        if len(name) > 255:
            raise self.damaged("a tensor's name is too long")
        if not 1 <= dimensions <= MOST_DIMENSIONS:
            raise self.damaged(f"{name} has {dimensions} dimensions")
        shape = tuple(reversed([self._number(_U64) for _ in range(dimensions)]))
        if 0 in shape:
            raise self.damaged(f"{name} is empty")
        return name, shape, self._number(_U32), self._number(_U64)

    def _strings(self, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise self.damaged(f"it claims an array of {count:,} strings")
        # A vocabulary is most of a header, so strings already read ahead skip the method calls.
        strings, length_at = [], _U64.unpack_from
        data, position = self._data, self.position
        for _ in range(count):
            start = position + 8
            if start <= len(data) and (end := start + length_at(data, position)[0]) <= len(data):
                strings.append(data[start:end].decode("utf-8", "surrogateescape"))
                position = end
            else:
                self.position = position
                strings.append(self.string())
                data, position = self._data, self.position
        self.position = position
        return strings

    def _numbers(self, code: int, count: int) -> Any:
        if code not in NUMBER_TYPES:
            raise self.damaged(f"a value has the type {code}, which is unknown or a nested array")
        dtype = NUMBER_TYPES[code]
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _number(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self._take(layout.size))[0])

    def _take(self, count: int) -> bytes:
        start, end = self.position, self.position + count
        if end > len(self._data):
            if end > self._file.size:
                raise self.damaged("its header runs past the end of the file")
            if end > MOST_HEADER_BYTES:
                raise self.damaged(f"its header is longer than {MOST_HEADER_BYTES:,} bytes")
            held = len(self._data)
            ahead = min(max(end, 2 * held, 1 << 20), self._file.size, MOST_HEADER_BYTES)
            self._data += self._file.read(held, ahead - held).tobytes()
        self.position = end
        return self._data[start:end]
