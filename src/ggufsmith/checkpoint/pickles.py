"""Reads a file of `torch.save` into lazy tensors.

torch only parses it, with the unpickler that builds tensors and runs nothing. The rows are then
read from the file like any others, so memory stays flat in the zip format and in the older one.
"""

import io
import math
import pickle
import struct
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ggufsmith.checkpoint.elements import TORCH_TYPES
from ggufsmith.container import Bytes, ByteSource, SourceFile, Tensor, remembering
from ggufsmith.errors import Error, import_extra

# What was saved, and the bytes of the file that each of its storages has, by key.
Loaded = tuple[Any, dict[str, range]]

_ENVELOPES = ("state_dict", "model_state_dict", "model", "module")  # of training scripts
_DOWNLOAD_IT = "leave out --stream"
_MOST_PICKLE_BYTES = 1 << 25
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OTHER_SIZE = "a tensor's size is not the one announced"
_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header: the lengths of the name and the extra field


def read_pickled(source: Path | ByteSource) -> dict[str, Tensor]:
    file = SourceFile(source) if isinstance(source, Path) else source
    path, is_zip = file.path, file.head.startswith(b"PK")
    if file.is_remote and not is_zip:
        raise Error("its format, from before torch 1.6, has no index", _DOWNLOAD_IT, file=path)
    torch = import_extra("torch", extra="torch", purpose=f"{path}: reading it")
    load, parser = _load_zip if is_zip else _load_old, _PickleParser(torch)
    try:
        with warnings.catch_warnings(action="ignore"):
            saved, places = load(parser, file)
        saved = next((saved[k] for k in _ENVELOPES if isinstance(saved.get(k), Mapping)), saved)
        return {
            str(name): _tensor(file, str(name), value, places[parser.key_of(value)])
            for name, value in saved.items()
            if isinstance(value, torch.Tensor)
        }
    except Error:
        raise
    except pickle.UnpicklingError as error:
        raise Error(
            "it is damaged, or holds objects that could be loaded only by running its code",
            "download it again, or save the model with save_pretrained",
            file=path,
        ) from error
    except Exception as error:  # torch raises whatever the damage trips over
        cause = f"{type(error).__name__}: {error!s:.120}".splitlines()[0]
        raise Error(
            f"damaged or cut short, or no dict of tensors ({cause})", "download it again", file=path
        ) from error


class _PickleParser:
    """The unpickler of `torch.load(weights_only=True)`, with storages that hold no data.

    `torch.load` itself will not do: up to 2.10 it reads every storage, and tells no offsets.
    """

    def __init__(self, torch: Any) -> None:
        self._torch, self._unpickler = torch, torch._weights_only_unpickler.Unpickler
        self._keys: dict[Any, str] = {}
        self.sizes: dict[str, tuple[int, int]] = {}  # of each storage, in elements and in bytes

    def parse(self, stream: BinaryIO) -> Any:
        unpickler = self._unpickler(stream, encoding="utf-8")
        unpickler.persistent_load = self._storage
        return unpickler.load()

    def key_of(self, tensor: Any) -> str:
        return self._keys[tensor.untyped_storage()]

    def _storage(self, reference: tuple[Any, ...]) -> Any:
        torch, (_, kind, key, _, count, *view) = self._torch, reference
        if any(view):
            raise ValueError("it has a view of a storage, from before torch 0.4")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        storage = torch.UntypedStorage(int(count) * dtype.itemsize, device="meta")
        self.sizes.setdefault(key, (count, storage.nbytes()))
        self._keys[storage] = key
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class _Seekable(io.RawIOBase):
    """What zipfile takes in the place of a path."""

    def __init__(self, file: ByteSource) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := (0, self._position, self._file.size)[whence] + offset) < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._file.size - self._position))
        if count:
            memoryview(buffer).cast("B")[:count] = self._file.read(self._position, count).data
        self._position += count
        return count


def _load_zip(parser: _PickleParser, file: ByteSource) -> Loaded:
    records = {}
    with zipfile.ZipFile(_Seekable(file)) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was zipped again after torch saved it")
            lengths = _ZIP_ENTRY.unpack(file.read(entry.header_offset, _ZIP_ENTRY.size).tobytes())
            start = entry.header_offset + _ZIP_ENTRY.size + sum(lengths)
            records[entry.filename.partition("/")[2]] = range(start, start + entry.file_size)

    def content(name: str) -> bytes:
        if len(records[name]) > _MOST_PICKLE_BYTES:
            raise ValueError(f"{name} is too long")
        return file.read(records[name].start, len(records[name])).tobytes()

    if "byteorder" in records and content("byteorder") != b"little":
        raise ValueError("it is not little-endian")
    saved = parser.parse(io.BytesIO(content("data.pkl")))
    places = {key: records[f"data/{key}"] for key in parser.sizes}
    if any(len(places[key]) != size for key, (_, size) in parser.sizes.items()):
        raise ValueError(_OTHER_SIZE)
    return saved, places


def _load_old(parser: _PickleParser, file: ByteSource) -> Loaded:
    """Five pickles: three of preamble, the object, and its storages' keys. Then each storage."""
    with file.path.open("rb") as stream:
        if parser.parse(stream) != _OLD_MAGIC:
            raise ValueError("torch.save did not write it")
        *_, saved, keys = (parser.parse(stream) for _ in range(4))
        position = stream.tell()
    places = {}
    for key in keys:
        count, size = parser.sizes[key]
        if int.from_bytes(file.read(position, 8), "little") != count:
            raise ValueError(_OTHER_SIZE)
        places[key] = range(position + 8, position + 8 + size)
        position = places[key].stop
    return saved, places


def _tensor(file: ByteSource, name: str, saved: Any, place: range) -> Tensor:
    type, shape = TORCH_TYPES[str(saved.dtype)], tuple(saved.shape) or (1,)
    size = type.block_bytes
    first, strides = saved.storage_offset() * size, [step * size for step in saved.stride()]
    reach = size + sum((n - 1) * step for n, step in zip(saved.shape, strides, strict=True))
    if 0 not in shape and first + reach > len(place):
        raise ValueError(f"{name} runs past its storage")
    if saved.is_contiguous():
        return file.tensor(name, shape, type, place.start + first)
    # A transposed or repeated view, which torch saves as it lies in memory.
    storage = file.tensor(name, (reach,), TORCH_TYPES["torch.uint8"], place.start + first)

    def read(start: int, stop: int) -> Bytes:
        held = storage.mapped() if storage.mapped else _held(storage)
        view = np.lib.stride_tricks.as_strided(held, (*shape, size), (*strides, 1))
        rows = view.reshape(math.prod(shape[:-1]), shape[-1], size)[start:stop]
        return np.ascontiguousarray(rows).reshape(stop - start, -1)

    return Tensor(name, shape, type, read)


@remembering(1)
def _held(storage: Tensor) -> Bytes:
    return storage.read(0, 1)
