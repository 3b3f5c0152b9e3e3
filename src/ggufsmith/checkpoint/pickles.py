"""Reads a file of `torch.save` into lazy tensors.

torch only parses it, with the unpickler that builds tensors and runs nothing. The rows are then
read from the file like any others, so memory stays flat in the zip format and in the older one.
"""

import io
import math
import pickle
import pickletools
import struct
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.checkpoint.elements import TORCH_TYPES
from ggufsmith.container import Bytes, ByteSource, SourceFile, Tensor, remembering
from ggufsmith.errors import Error, import_extra

# What was saved, and a function from one of its storages to where that starts in the file.
Loaded = tuple[Any, Callable[[Any], int]]

_ENVELOPES = ("state_dict", "model_state_dict", "model", "module")  # of training scripts
_DOWNLOAD_IT = "leave out --stream"
_MOST_PICKLE_BYTES = 1 << 25
_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header: the lengths of the name and the extra field


def read_pickled(source: Path | ByteSource) -> dict[str, Tensor]:
    file = SourceFile(source) if isinstance(source, Path) else source
    path, is_zip = file.path, file.head.startswith(b"PK")
    if file.is_remote and not is_zip:
        raise Error("its format, from before torch 1.6, has no index", _DOWNLOAD_IT, file=path)
    torch = import_extra("torch", extra="torch", purpose=f"{path}: reading it")
    load = _load_zip if is_zip else _load_old
    try:
        with warnings.catch_warnings(action="ignore"):
            saved, offset_of = load(torch, file)
        saved = next((saved[k] for k in _ENVELOPES if isinstance(saved.get(k), Mapping)), saved)
        return {
            str(name): _tensor(file, str(name), value, offset_of(value.untyped_storage()))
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


class _Seekable(io.RawIOBase):
    """What zipfile and torch take in the place of a path."""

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


def _load_zip(torch: Any, file: ByteSource) -> Loaded:
    records = {}
    with zipfile.ZipFile(_Seekable(file)) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was zipped again after torch saved it")
            if entry.filename.endswith("/byteorder") and archive.read(entry) != b"little":
                raise ValueError("it is not little-endian")
            if "/data/" not in entry.filename and entry.file_size > _MOST_PICKLE_BYTES:
                raise ValueError(f"{entry.filename} is too long")
            lengths = _ZIP_ENTRY.unpack(file.read(entry.header_offset, _ZIP_ENTRY.size).tobytes())
            records[entry.header_offset + _ZIP_ENTRY.size + sum(lengths)] = entry.file_size

    def offset_of(storage: Any) -> int:
        offset = int(storage._checkpoint_offset)
        if records.get(offset) != storage.nbytes():  # torch predicts it without looking
            raise ValueError("a tensor is not where torch would have put it")
        return offset

    source = _Seekable(file) if file.is_remote else file.path
    return torch.load(source, map_location="meta", weights_only=True), offset_of


def _load_old(torch: Any, file: ByteSource) -> Loaded:
    """Five pickles: three of preamble, the object, and its storages' keys. Then each storage."""
    storages = []  # never touched, so never resident; in the order that the object names them

    def note(storage: Any, location: str) -> Any:
        storages.append(storage)
        return storage

    with torch.serialization.skip_data():
        saved = torch.load(file.path, map_location=note, weights_only=True)
    with file.path.open("rb") as stream:
        *_, named, keys = (
            [text for _, text, _ in pickletools.genops(stream) if isinstance(text, str)]
            for _ in range(5)
        )
        position = stream.tell()
    by_key = dict(zip(dict.fromkeys(filter(set(keys).__contains__, named)), storages, strict=True))
    offsets = {}
    for key in keys:
        count, size = int.from_bytes(file.read(position, 8), "little"), by_key[key].nbytes()
        if size not in (count, 2 * count, 4 * count, 8 * count):
            raise ValueError("a tensor's size is not the one announced")
        offsets[by_key[key].data_ptr()] = position + 8
        position += 8 + size
    return saved, lambda storage: offsets[storage.data_ptr()]


def _tensor(file: ByteSource, name: str, saved: Any, storage_start: int) -> Tensor:
    type, shape = TORCH_TYPES[str(saved.dtype)], tuple(saved.shape) or (1,)
    size, storage_bytes = type.block_bytes, saved.untyped_storage().nbytes()
    first, strides = saved.storage_offset() * size, [step * size for step in saved.stride()]
    reach = size + sum((n - 1) * step for n, step in zip(saved.shape, strides, strict=True))
    if 0 not in shape and first + reach > storage_bytes:
        raise ValueError(f"{name} runs past its storage")
    if saved.is_contiguous():
        return file.tensor(name, shape, type, storage_start + first)
    # A transposed or repeated view, which torch saves as it lies in memory.
    storage = file.tensor(name, (reach,), TORCH_TYPES["torch.uint8"], storage_start + first)

    def read(start: int, stop: int) -> Bytes:
        held = storage.mapped() if storage.mapped else _held(storage)
        view = np.lib.stride_tricks.as_strided(held, (*shape, size), (*strides, 1))
        rows = view.reshape(math.prod(shape[:-1]), shape[-1], size)[start:stop]
        return np.ascontiguousarray(rows).reshape(stop - start, -1)

    return Tensor(name, shape, type, read)


@remembering(1)
def _held(storage: Tensor) -> Bytes:
    return storage.read(0, 1)
