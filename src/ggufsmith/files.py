"""Reading files that people edit, and writing files that are complete or absent."""

import codecs
import fcntl
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ggufsmith.errors import Error

StrPath = str | os.PathLike[str]

MOST_TEXT_BYTES = 1 << 30  # of a file that is read whole

_DESCRIPTORS = "/proc/self/fd"
_CORRECT_IT = "correct it or fetch it again"
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def refusing_os_errors(path: StrPath, action: str) -> Iterator[None]:
    """Turn an operating system error into one line about `path`. `action` is "read" or "write"."""
    try:
        yield
    except OSError as error:
        advice = "check the path and its permissions"
        if action == "write":
            advice = "check the folder, its permissions and its free space"
        raise Error(f"cannot {action} it ({error.strerror or error})", advice, file=path) from error


def refuse_lfs_pointer(path: StrPath, head: bytes) -> None:
    """Raise if `head`, a file's first 200 bytes or more, is what Git leaves without LFS."""
    if head.startswith(_LFS_POINTER):
        size = head[:200].partition(b"size ")[2].strip().decode(errors="replace")
        cause = f"this is a Git LFS pointer to a file of {size or 'unknown'} bytes, not the file"
        raise Error(cause, "run `git lfs pull` in its folder", file=path)


def read_bytes(path: StrPath) -> bytes:
    with refusing_os_errors(path, "read"):
        if Path(path).stat().st_size > MOST_TEXT_BYTES:
            raise Error(
                f"is longer than {MOST_TEXT_BYTES:,} bytes", "name a smaller file", file=path
            )
        data = Path(path).read_bytes()
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: StrPath) -> str:
    return decode_text(read_bytes(path), path)


def decode_text(data: bytes, path: StrPath) -> str:
    """The same text in any encoding that `json` takes, and with any line ending."""
    with _refusing_other_encodings(path):
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    return text.lstrip("\ufeff")


def read_json(path: StrPath) -> dict[str, Any]:
    """A file that holds one JSON object."""
    return parse_json(read_bytes(path), path)


def parse_json(data: bytes, path: StrPath) -> dict[str, Any]:
    try:
        with _refusing_other_encodings(path):
            content = json.loads(data.removeprefix(codecs.BOM_UTF8))  # some files have two
    except (ValueError, RecursionError) as error:
        raise Error(f"not valid JSON ({error})", _CORRECT_IT, file=path) from error
    if not isinstance(content, dict):
        raise Error("expected a JSON object in braces", _CORRECT_IT, file=path)
    return content


@contextmanager
def _refusing_other_encodings(path: StrPath) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not Unicode text"
        raise Error(cause, "save it as UTF-8", file=path) from error


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def refuse_to_overwrite(path: Path, force: bool) -> None:
    with refusing_os_errors(path, "write"):
        if path.is_dir():
            raise Error("is a folder", "name a file to write", file=path)
        if path.exists() and not path.is_file():
            raise Error("is a device or a pipe", "name a file to write", file=path)
        if path.exists() and not force:
            raise Error(
                "already exists", "choose another name, or overwrite it with --force", file=path
            )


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
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends without an exception.

    It is not flushed to the disk, which would take as long as writing it: the promise covers the
    end of the process, not a loss of power.
    """
    refuse_to_overwrite(path, force=True)
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    with refusing_os_errors(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent)
        nameless = _open_nameless(path.parent)
        try:
            with nameless or partial.open("x+b") as file:
                with suppress(OSError):  # not every file system has locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield file
                file.flush()
                if nameless:  # a src_dir_fd makes Python follow the link; its value goes unused
                    os.link(f"{_DESCRIPTORS}/{file.fileno()}", partial, src_dir_fd=file.fileno())
                os.close(os.dup(file.fileno()))  # where a network file system reports a full disk
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """On Linux, a file that vanishes with the process, however that ends."""
    if hasattr(os, "O_TMPFILE") and Path(_DESCRIPTORS).is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _remove_abandoned(folder: Path) -> None:
    """Delete what a killed writer left. A living one holds its file's lock."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.stat().st_size:  # an empty one may be about to get its lock
                path.unlink()
