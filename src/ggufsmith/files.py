"""Paths as people type them, and reading files that people edit."""

import codecs
import errno
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ggufsmith.errors import Error
from ggufsmith.inputs import note_input

StrPath = str | os.PathLike[str]

MOST_TEXT_BYTES = 1 << 30  # of a file that is read whole

_CORRECT_IT = "correct it or fetch it again"
_NO_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # half pairs, which only JSON spells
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
        if error.errno == errno.EMFILE:
            advice = "allow more open files with `ulimit -n`"
        raise Error(f"cannot {action} it ({error.strerror or error})", advice, file=path) from error
    except ValueError:
        check_path(path)
        raise


def check_path(path: StrPath) -> None:
    """Refuse what the operating system cannot even be asked about."""
    try:
        encoded = os.fsencode(path)
    except UnicodeEncodeError as error:
        cause = f"this locale's {error.encoding} cannot spell that name"
        raise Error(cause, "set PYTHONUTF8=1, or choose another name", file=path) from error
    if b"\0" in encoded:
        raise Error("a path cannot hold a null character", "correct it", file=path)


def real_path(path: StrPath) -> Path:
    """With links followed. `Path.resolve` raises on a loop; this leaves that to `open`."""
    check_path(path)
    return Path(os.path.realpath(path))


def expanded_path(path: StrPath) -> Path:
    """As in a shell, a ~name that is nobody's home stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def name_as_text(name: str) -> str:
    """A file's name or an argument may hold any bytes, and text that we store must be UTF-8."""
    name = _NO_BYTE.sub("\ufffd", name)
    return name.encode(errors="surrogateescape").decode(errors="replace")


def json_text(content: Any) -> str:
    """In ASCII. Strict readers refuse the escape that a stray byte of a name would get."""
    return json.dumps(json.loads(name_as_text(json.dumps(content, ensure_ascii=False))), indent=2)


def refuse_lfs_pointer(path: StrPath, head: bytes) -> None:
    """Raise if `head`, a file's first 200 bytes or more, is what Git leaves without LFS."""
    if head.startswith(_LFS_POINTER):
        size = head[:200].partition(b"size ")[2].strip().decode(errors="replace")
        cause = f"this is a Git LFS pointer to a file of {size or 'unknown'} bytes, not the file"
        raise Error(cause, "run `git lfs pull` in its folder", file=path)


def read_bytes(path: StrPath, *, watch: bool = True) -> bytes:
    """`watch` is `note_input`'s."""
    with refusing_os_errors(path, "read"):
        note_input(Path(path), status := Path(path).stat(), watch=watch)
        if status.st_size > MOST_TEXT_BYTES:
            raise Error(
                f"is longer than {MOST_TEXT_BYTES:,} bytes", "name a smaller file", file=path
            )
        data = Path(path).read_bytes()
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: StrPath, *, watch: bool = True) -> str:
    return decode_text(read_bytes(path, watch=watch), path)


def decode_text(data: bytes, path: StrPath) -> str:
    """The same text in any encoding that `json` takes, and with any line ending."""
    with _refusing_other_encodings(path):
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    return text.lstrip("\ufeff")


def read_json(path: StrPath) -> dict[str, Any]:
    """A file that holds one JSON object."""
    return parse_json(read_bytes(path), path)


def read_any_json(path: StrPath) -> Any:
    return _json_value(read_bytes(path), path)


def parse_json(data: bytes, path: StrPath) -> dict[str, Any]:
    if not isinstance(content := _json_value(data, path), dict):
        raise Error("expected a JSON object in braces", _CORRECT_IT, file=path)
    return content


def _json_value(data: bytes, path: StrPath) -> Any:
    try:
        with _refusing_other_encodings(path):
            return json.loads(data.removeprefix(codecs.BOM_UTF8))  # some files have two
    except (ValueError, RecursionError) as error:
        raise Error(f"not valid JSON ({error})", _CORRECT_IT, file=path) from error


@contextmanager
def _refusing_other_encodings(path: StrPath) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not Unicode text"
        raise Error(cause, "save it as UTF-8", file=path) from error


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
