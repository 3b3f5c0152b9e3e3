"""Writing files that are complete or absent, and that replace nothing unasked."""

import ctypes
import fcntl
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ggufsmith.errors import Error
from ggufsmith.files import real_path, refusing_os_errors
from ggufsmith.inputs import input_at, is_replaceable

_DESCRIPTORS = "/proc/self/fd"
_PARTIAL = ".ggufsmith.partial"


class NameTakenError(Error):
    """Something that is not ours to replace has the name of an output."""


def refuse_to_overwrite(path: Path, force: bool) -> None:
    """An input is refused even with `force`."""
    with refusing_os_errors(path, "write"):
        target = real_path(path)  # which also sees through absent/.., as the writing does
        if name := input_at(target):
            cause = "this is an input" if name == path else f"this is the input {name}"
            raise NameTakenError(cause, "name another output", file=path)
        with suppress(FileNotFoundError):
            mode = target.stat().st_mode
            if not stat.S_ISREG(mode):
                cause = "is a folder" if stat.S_ISDIR(mode) else "is a device or a pipe"
                raise Error(cause, "name a file to write", file=path)
        is_taken = os.path.lexists(path) or os.path.lexists(target)
        if is_taken and not (force or is_replaceable(path)):
            raise _taken(path)


def _taken(path: Path) -> Error:
    way_out = "choose another name, or overwrite it with --force"
    return NameTakenError("already exists", way_out, file=path)


def nearest_folder(folder: Path) -> Path:
    """`folder`, or if it has yet to be made, the one that it would be made in."""
    folder = folder.absolute()
    with refusing_os_errors(folder, "write"):
        return next(path for path in (folder, *folder.parents) if path.is_dir())


def free_space(folder: Path) -> int:
    """Bytes. `folder` need not exist yet."""
    with refusing_os_errors(folder, "write"):
        usage = shutil.disk_usage(nearest_folder(folder))
    return usage.free if usage.total else 1 << 62  # some network file systems report no size


def check_free_space(folder: Path, needed: int, purpose: str) -> None:
    if needed > (free := free_space(folder)):
        cause = f"{purpose} needs {needed:,} bytes and {free:,} are free"
        raise Error(cause, "make room, or use another disk", file=folder)


@contextmanager
def atomic_write(path: Path, force: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends without an exception.

    Without `force`, the name must still be free then. With it, a link is followed, and the file
    that is replaced passes on its mode and its owner. It is not flushed to the disk, which would
    take as long as writing it: the promise covers the end of the process, not a loss of power.
    """
    refuse_to_overwrite(path, force)
    with refusing_os_errors(path, "write"):
        target = real_path(path)
        partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}{_PARTIAL}")
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent)
        nameless = _open_nameless(target.parent)
        try:
            with nameless or partial.open("x+b") as file:
                with suppress(OSError):  # not every file system has locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                _inherit_access(file.fileno(), target)
                yield file
                file.flush()
                if nameless:  # a src_dir_fd makes Python follow the link; its value goes unused
                    os.link(f"{_DESCRIPTORS}/{file.fileno()}", partial, src_dir_fd=file.fileno())
                os.close(os.dup(file.fileno()))  # where a network file system reports a full disk
                refuse_to_overwrite(path, force)
                if force or is_replaceable(path):
                    partial.replace(target)
                elif not _name_if_free(partial, target):
                    raise _taken(path)
        finally:
            partial.unlink(missing_ok=True)


def reserve_space(descriptor: int, size: int) -> None:
    """Allocate a file's blocks at once, where that is cheap. Writing then holds its lock for less
    time. A failure is left for the writes to meet.

    This is not for a file that will replace another: ext4 puts the data on the disk before such a
    rename only if its blocks are yet to be allocated.
    """
    if sys.platform == "linux":
        # Where the file system cannot allocate, `os.posix_fallocate` writes to every block.
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _name_if_free(partial: Path, target: Path) -> bool:
    """A rename would replace whatever has the name by then; a link fails."""
    try:
        os.link(partial, target)
    except OSError:  # which is also the answer of FAT, and of others that have no links
        if os.path.lexists(target):
            return False
        partial.replace(target)
    return True


def _inherit_access(descriptor: int, replaced: Path) -> None:
    """Each step is one that a file system, or the user's rights, may not allow."""
    with suppress(OSError):
        status = replaced.stat()
        for owner in (-1, status.st_uid):
            with suppress(OSError):
                os.fchown(descriptor, owner, status.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _open_nameless(folder: Path) -> BinaryIO | None:
    """On Linux, a file that vanishes with the process, however that ends."""
    if hasattr(os, "O_TMPFILE") and Path(_DESCRIPTORS).is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _remove_abandoned(folder: Path) -> None:
    """Delete what a killed writer left. A living one holds its file's lock."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}{_PARTIAL}"):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.stat().st_size:  # an empty one may be about to get its lock
                path.unlink()
