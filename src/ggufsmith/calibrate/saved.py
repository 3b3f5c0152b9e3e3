"""The folder in which a calibration keeps its work, so that it can go on after an interruption."""

import fcntl
import io
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import Error, warn
from ggufsmith.files import refusing_os_errors

VERSION = 1  # of these files, and of the method that makes them


class SavedWork:
    """Arrays by name. Each has a checksum, since a machine may lose power before it is written."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key = folder, key

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> NDArray[Any]:
        with refusing_os_errors(self._folder, "read"):
            data = self._path(name).read_bytes()
        if len(data) < 4 or _checksum(memoryview(data)[:-4]) != data[-4:]:
            self.discard("*")
            raise Error("the work saved here is damaged", "run this again", file=self._folder)
        return np.load(io.BytesIO(data))

    def __setitem__(self, name: str, array: NDArray[Any]) -> None:
        buffer, partial = io.BytesIO(), self._folder / "partial"
        np.save(buffer, array)
        buffer.write(_checksum(buffer.getbuffer()))
        with refusing_os_errors(self._folder, "write"):
            partial.write_bytes(buffer.getbuffer())
            partial.replace(self._path(name))

    def discard(self, pattern: str) -> None:
        with refusing_os_errors(self._folder, "write"):
            for path in sorted(self._folder.glob(self._path(pattern).name), reverse=True):
                path.unlink()

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._key}-{name}"


@contextmanager
def saved_work(folder: Path, key: str) -> Iterator[SavedWork]:
    """What `folder` holds under another `key` is dropped. The folder goes when the block ends,
    unless that is by an error or an interruption that leaves work in it."""
    key = f"{VERSION}-{key}"
    with refusing_os_errors(folder, "write"):
        folder.mkdir(exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _lock(descriptor, folder)
        with refusing_os_errors(folder, "write"):
            others = [path for path in folder.iterdir() if not path.name.startswith(key)]
            for path in others:
                path.unlink()
        if any(folder.iterdir()):
            warn(f"{folder}: going on with the calibration that is saved here")
        elif others:
            warn(f"{folder}: held a calibration of another model, text or setting; starting over")
        try:
            yield SavedWork(folder, key)
        except BaseException:
            if len(list(folder.iterdir())) > 1:  # more than its tokens
                warn(f"{folder}: holds the work so far; run the same again to go on, or delete it")
            else:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)


def saved_bytes(folder: Path) -> int:
    with suppress(OSError):
        return sum(path.stat().st_size for path in folder.iterdir())
    return 0


def _lock(descriptor: int, folder: Path) -> None:
    with suppress(OSError):  # not every file system has locks
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            cause = "another calibration for the same output is using it"
            raise Error(cause, "wait for that one, or name another output", file=folder) from None


def _checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
