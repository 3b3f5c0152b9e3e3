"""Reads a GGUF file's header. Every count and offset is checked, since C will trust them."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.container.shards import read_set
from ggufsmith.container.source import ByteSource, SourceFile
from ggufsmith.container.types import type_with_id
from ggufsmith.container.values import (
    ALIGNMENT,
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    NUMBER_TYPES,
    STRING,
    scalar,
)
from ggufsmith.container.weights import Metadata, Tensor, Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath
from ggufsmith.quantities import round_up

# Far above real models: a 262,000-token vocabulary with its merges makes a header of 16 MB.
MOST_HEADER_BYTES = 1 << 27
MOST_ENTRIES = 1 << 16  # keys, and tensors
MOST_STRINGS = 1 << 22  # in all arrays together
MOST_STRING_BYTES = 1 << 25  # some tools store all of tokenizer.json as one string
MOST_NAME_BYTES = 1 << 10  # of a key or a tensor
MOST_DIMENSIONS = 4
MOST_ALIGNMENT = 1 << 16

OLD_MAGICS = {b"lmgg": "ggml", b"fmgg": "ggmf", b"tjgg": "ggjt"}
# model.gguf.part1of2, model.gguf-split-a, model.gguf.001
_BYTE_PART = re.compile(r"\.gguf[-._](part[-_.]?\w+|split[-_.]?\w+|[a-z]{1,2}|\d+)$", re.IGNORECASE)

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


def read_gguf(path: StrPath) -> Weights:
    """The keys and lazy tensors of a file, or of the whole set if it is any one of its shards."""
    return read_set(Path(path), _read_file)


def _read_file(path: Path) -> Weights:
    """Checks the header; no tensor data is read."""
    try:
        return read_one_gguf(SourceFile(path))
    except Error as error:
        if _BYTE_PART.search(path.name) and path.exists():
            cause = "this is one part of a file that was cut up by bytes, not a GGUF shard"
            way_out = "join the parts in order: cat PART... > model.gguf"
            raise Error(cause, way_out, file=path) from error
        raise


def read_one_gguf(file: ByteSource) -> Weights:
    """One file, even if it is a shard."""
    path = file.path
    header = _Header(file)
    tensor_count, key_count = header.preamble()

    metadata: Metadata = {}
    for _ in range(key_count):
        key = header.string(MOST_NAME_BYTES)
        if key in metadata:
            raise header.damaged(f"the key {key} appears twice")
        metadata[key] = header.value()
    tensors: dict[str, Tensor] = {}
    weights = Weights(str(path), metadata, tensors)

    alignment = scalar(weights, ALIGNMENT, int)
    alignment = DEFAULT_ALIGNMENT if alignment is None else alignment
    if not 4 <= alignment <= MOST_ALIGNMENT or alignment.bit_count() != 1:
        raise header.damaged(f"its alignment, {alignment}, is no power of two from 4 to 65536")

    entries = [header.tensor_entry() for _ in range(tensor_count)]
    data_start = round_up(header.position, alignment)
    free_from = 0
    for name, shape, type_id, offset in entries:
        type = type_with_id(type_id)
        if type is None:
            cause = f"{name} has the unknown tensor type {type_id}"
            raise Error(cause, "use another quantization of this model", file=path)
        if name in tensors:
            raise header.damaged(f"the tensor {name} appears twice")
        if shape[-1] % type.block_weights:
            raise header.damaged(f"{name}'s rows of {shape[-1]} are not whole {type} blocks")
        if offset < free_from or offset % alignment:
            raise header.damaged(f"{name} overlaps another tensor or is not aligned")
        tensors[name] = file.tensor(name, shape, type, data_start + offset)
        free_from = offset + tensors[name].nbytes
    end = data_start + round_up(free_from, alignment)
    if file.size >= end + len(MAGIC) and file.read(end, len(MAGIC)).tobytes() == MAGIC:
        raise Error(
            "this is several GGUF shards joined end to end",
            "shards are not joined: keep them in one folder under their own names, and name any "
            "one of them",
            file=path,
        )
    return weights


class _Header:
    """A cursor over the start of a file, which reads further ahead as it is needed."""

    def __init__(self, file: ByteSource) -> None:
        self._file = file
        self._data = b""
        self._strings_left = MOST_STRINGS
        self._length = _U64  # the layout of counts and lengths
        self.position = 0

    def damaged(self, cause: str) -> Error:
        return Error(f"damaged GGUF: {cause}", "download or convert it again", file=self._file.path)

    def preamble(self) -> tuple[int, int]:
        path, magic = self._file.path, self._file.head[: len(MAGIC)]
        if magic in OLD_MAGICS:
            cause = f"this is the {OLD_MAGICS[magic]} format, from before GGUF"
            raise Error(cause, "convert it with `ggufsmith upgrade OLD -o NEW`", file=path)
        if magic != MAGIC:
            raise Error("not a GGUF file", "make one with `ggufsmith convert FOLDER`", file=path)
        self.position = len(MAGIC)
        version = self._number(_U32)
        if version not in (1, 2, 3):
            found = (
                "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            )
            raise Error(f"{found} is not supported", "download or convert another copy", file=path)
        self._length = _U32 if version == 1 else _U64
        counts = self._number(self._length), self._number(self._length)
        if max(counts) > MOST_ENTRIES:
            raise self.damaged(f"it claims {max(counts):,} keys or tensors")
        return counts

    def string(self, most: int = MOST_STRING_BYTES) -> str:
        length = self._number(self._length)
        if length > most:
            raise self.damaged(f"it claims a string of {length:,} bytes")
        # Some tools store tokens that are not UTF-8; the escapes carry them through unchanged.
        return self._take(length).decode(errors="surrogateescape")

    def value(self) -> Any:
        code = self._number(_U32)
        if code == STRING:
            return self.string()
        if code != ARRAY:
            number = self._numbers(code, 1)[0]
            return bool(number) if number.dtype == np.bool_ else number
        code, count = self._number(_U32), self._number(self._length)
        return self._strings(count) if code == STRING else self._numbers(code, count)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, dimensions = self.string(MOST_NAME_BYTES), self._number(_U32)
        if not 1 <= dimensions <= MOST_DIMENSIONS:
            raise self.damaged(f"{name} has {dimensions} dimensions")
        shape = tuple(reversed([self._number(self._length) for _ in range(dimensions)]))
        if 0 in shape:
            raise self.damaged(f"{name} is empty")
        return name, shape, self._number(_U32), self._number(_U64)

    def _strings(self, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise self.damaged(f"it claims an array of {count:,} strings")
        # A vocabulary is most of a header, so strings already read ahead skip the method calls.
        strings, length_at, skip = [], self._length.unpack_from, self._length.size
        data, position = self._data, self.position
        for _ in range(count):
            start = position + skip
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
        data = self._take(count * dtype.itemsize)
        return (
            np.frombuffer(data, np.uint8) != 0 if dtype == np.bool_ else np.frombuffer(data, dtype)
        )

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
            ahead = min(max(end, 2 * held, 1 << 16), self._file.size, MOST_HEADER_BYTES)
            self._data += self._file.read(held, ahead - held).tobytes()
        self.position = end
        return self._data[start:end]
