"""Checks a repo's cached files against the Hub's hashes. Its client checks only their sizes."""

import hashlib
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ggufsmith.errors import Error
from ggufsmith.files import refusing_os_errors
from ggufsmith.machine import cache_folder, thread_count
from ggufsmith.outputs import atomic_write

_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class RepoFile(NamedTuple):
    """A mirror may give neither, and a gated repo hides its hashes: they are then 0 and ""."""

    size: int
    digest: str  # SHA-256 for a file in LFS; for any other, Git's SHA-1

    @classmethod
    def of(cls, sibling: Any) -> "RepoFile":
        digest = str(sibling.lfs.sha256 if sibling.lfs else sibling.blob_id)
        return cls(int(sibling.size or 0), digest if _DIGEST.fullmatch(digest) else "")


def keep_listing(commit: str, files: Mapping[str, RepoFile]) -> None:
    """For checks with no network. Losing it costs one request."""
    with suppress(Error), atomic_write(cache_folder() / "listed" / commit) as file:
        file.write(json.dumps(files).encode())


def kept_listing(commit: str) -> dict[str, RepoFile]:
    with suppress(Error, OSError, ValueError, TypeError, AttributeError):
        content = json.loads((cache_folder() / "listed" / commit).read_bytes())
        return {name: RepoFile(*fields) for name, fields in content.items()}
    return {}


def unsound(folder: Path, files: Mapping[str, RepoFile]) -> list[str]:
    """The names of those that are in `folder`, and are not what the Hub has."""
    held = [name for name in files if (folder / name).exists()]
    with ThreadPoolExecutor(thread_count()) as pool:
        sound = pool.map(lambda name: _is_sound(folder / name, files[name]), held)
        return [name for name, is_sound in zip(held, sound, strict=True) if not is_sound]


def new_hash(file: RepoFile) -> "hashlib._Hash":
    """What the file's bytes turn into its digest."""
    return hashlib.sha1(b"blob %d\0" % file.size) if len(file.digest) == 40 else hashlib.sha256()


def _is_sound(path: Path, wanted: RepoFile) -> bool:
    """A mark in our cache saves reading the file again, until it is written to."""
    with refusing_os_errors(path, "read"), path.open("rb") as file:
        status = path.stat()
        if wanted.size not in (0, status.st_size):
            return False
        if not wanted.digest:
            return True
        mark = f"checked/{wanted.digest}-{status.st_ino}-{status.st_mtime_ns}"
        with suppress(Error, OSError):
            if (cache_folder() / mark).exists():
                return True
        start = new_hash(wanted._replace(size=status.st_size))
        if hashlib.file_digest(file, lambda: start).hexdigest() != wanted.digest:
            return False
    with suppress(Error, OSError):
        (cache_folder() / mark).parent.mkdir(parents=True, exist_ok=True)
        (cache_folder() / mark).touch()
    return True
