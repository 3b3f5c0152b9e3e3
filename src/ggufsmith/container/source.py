"""An open file that tensors are read from, by copying rows or through a mapping."""

import mmap
import os
import struct
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.container.types import TensorType
from ggufsmith.container.weights import Bytes, Tensor
from ggufsmith.errors import Error
from ggufsmith.files import refuse_lfs_pointer, refusing_os_errors
from ggufsmith.inputs import file_version, note_input
from ggufsmith.machine import keep_descriptors_spare


class ByteSource(ABC):
    """A file, here or on a server, whose `path` is what messages call it."""

    is_remote = False  # then each read far from the last costs a request

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.head = self.read(0, min(size, 200)).tobytes()
        refuse_lfs_pointer(path, self.head)
        if self.head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise Error("this is a web page", "download the file itself, not its page", file=path)
        if not any(self.head):
            raise Error("the file is empty or blank", "download or convert it again", file=path)

    @abstractmethod
    def read(self, offset: int, count: int) -> Bytes:
        """Exactly `count` bytes, or an `Error`. Safe from any thread."""

    def check_range(self, offset: int, count: int) -> None:
        if offset + count > self.size:
            raise Error("the file ends early", "download or convert it again", file=self.path)

    def tensor(self, name: str, shape: tuple[int, ...], type: TensorType, offset: int) -> Tensor:
        """The tensor whose rows start at byte `offset`, once they are known to lie in the file."""
        row_bytes = type.row_bytes(shape[-1])

        def read(start: int, stop: int) -> Bytes:
            data = self.read(offset + start * row_bytes, (stop - start) * row_bytes)
            return data.reshape(stop - start, row_bytes)

        tensor = Tensor(name, shape, type, read)
        if (end := offset + tensor.nbytes) > self.size:
            cause = f"the file is cut short: {name} ends at byte {end:,} of {self.size:,}"
            raise Error(cause, "download or convert it again", file=self.path)
        return tensor


class SourceFile(ByteSource):
    """Stays open for as long as one of its tensors lives.

    A read gives the bytes that the file had when it was opened, or an `Error`. The name may be
    deleted or given to another file meanwhile, since only the descriptor is used.
    """

    def __init__(self, path: Path) -> None:
        with refusing_os_errors(path, "read"):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._descriptor)
            keep_descriptors_spare(self._descriptor)
            note_input(path, status := os.fstat(self._descriptor))
            self._version = file_version(status)
            os.pread(self._descriptor, 1, 0)  # which a pipe or a folder fails, whatever its size
        super().__init__(path, status.st_size)
        if os.path.lexists(f"{path}.aria2"):  # it has its full size from the start
            raise Error("aria2 has not finished downloading it", "resume the download", file=path)

    def check_unchanged(self) -> None:
        """Raise if the file was written to since it was opened.

        Call it after using the bytes, not before: a writer moves the time first.
        """
        with refusing_os_errors(self.path, "read"):
            unchanged = file_version(os.fstat(self._descriptor)) == self._version
        if not unchanged:
            way_out = "let whatever writes it finish, and start again"
            raise Error("the file changed while it was in use", way_out, file=self.path)

    def read(self, offset: int, count: int) -> Bytes:
        data = np.empty(count, np.uint8)
        done = 0
        while done < count:
            with refusing_os_errors(self.path, "read"):
                got = os.preadv(self._descriptor, [data[done:].data], offset + done)
            if got == 0:
                self.check_unchanged()
                raise Error("the file ends early", "download or convert it again", file=self.path)
            done += got
        self.check_unchanged()
        return data

    def tensor(self, name: str, shape: tuple[int, ...], type: TensorType, offset: int) -> Tensor:
        tensor = super().tensor(name, shape, type, offset)

        def mapped() -> Bytes:
            return self._mapping[offset : offset + tensor.nbytes].reshape(-1, tensor.row_bytes)

        return Tensor(name, shape, type, tensor.read, mapped, self.check_unchanged)

    @cached_property
    def _mapping(self) -> Bytes:
        with refusing_os_errors(self.path, "read"):
            return np.frombuffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ), np.uint8)


class Cursor:
    """Reads one field after another. `damaged` makes the error for a field that cannot be."""

    def __init__(self, file: SourceFile, damaged: Callable[[str], Error], position: int) -> None:
        self.file, self.damaged, self.position = file, damaged, position
        self._start, self._data = 0, b""

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout), 32))

    def take(self, count: int, most: int, least: int = 0) -> bytes:
        start, end = self.position, self.position + count
        if not least <= count <= most or end > self.file.size:
            raise self.damaged(f"{count:,} bytes are claimed at byte {start:,}")
        if end > self._start + len(self._data):
            ahead = min(max(count, 1 << 14), self.file.size - start)
            self._start, self._data = start, self.file.read(start, ahead).tobytes()
        self.position = end
        return self._data[start - self._start : end - self._start]
