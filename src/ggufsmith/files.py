"""Reading files that people edit, and writing files that are complete or absent."""

import codecs
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ggufsmith.errors import Error

StrPath = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def explained(path: StrPath, action: str) -> Iterator[None]:
    """Turn an operating system error into one line about `path`. `action` is "read" or "write"."""
    try:
        yield
    except OSError as error:
        advice = "check the path and its permissions"
        if action == "write":
            advice = "check the folder, its permissions and its free space"
        raise Error(f"{path}: cannot {action} it ({error.strerror or error}); {advice}") from error


def refuse_lfs_pointer(path: StrPath, head: bytes) -> None:
    """Raise if `head`, a file's first 200 bytes or more, is what Git leaves without LFS."""
    if head.startswith(_LFS_POINTER):
        size = head[:200].partition(b"size ")[2].strip().decode(errors="replace")
        raise Error(
            f"{path}: this is a Git LFS pointer to a file of {size or 'unknown'} bytes, "
            "not the file; run `git lfs pull` in its folder"
        )


def read_bytes(path: StrPath) -> bytes:
    with explained(path, "read"):
        data = Path(path).read_bytes()
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: StrPath) -> str:
    """The same text whichever Unicode encoding, byte order mark and line ending it was saved in."""
    return decode_text(read_bytes(path), path)


def decode_text(data: bytes, path: StrPath) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{path}: byte {error.start} is not Unicode text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: StrPath) -> dict[str, Any]:
    """A file that holds one JSON object."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: StrPath) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: not valid JSON ({error}); correct it or fetch it again") from error
    if not isinstance(content, dict):
        raise Error(f"{path}: expected a JSON object in braces; correct it or fetch it again")
    return content


def refuse_to_overwrite(path: Path, force: bool) -> None:
    if path.is_dir():
        raise Error(f"{path}: is a folder; name a file to write")
    if path.exists() and not force:
        raise Error(f"{path}: already exists; choose another name, or overwrite it with --force")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends without an exception."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with explained(path, "write"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("xb") as file:
                yield file
            temporary.replace(path)
    finally:
        if temporary.exists():
            temporary.unlink()
