"""Deletes the weights that a batch downloaded, and never those that were in the cache before."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ggufsmith.checkpoint.hub import (
    Origin,
    drop_weights,
    droppable_downloads,
    has_weights,
    locate,
    snapshots_folder,
)
from ggufsmith.errors import TransientError
from ggufsmith.files import refusing_os_errors
from ggufsmith.jobs.state import digest
from ggufsmith.machine import cache_folder

_FETCHING, _LAST = b"f", b"l"


class Download(NamedTuple):
    """A model's weights in a repo."""

    origin: Origin
    files: tuple[str, ...] = ()  # a GGUF file's shards; a checkpoint's are known from its index

    @property
    def folder(self) -> Path:
        return snapshots_folder(self.origin.repo) / self.origin.commit

    def is_here(self) -> bool:
        if self.files:
            return all((self.folder / name).exists() for name in self.files)
        return has_weights(self.folder)


@contextmanager
def borrowed(download: Download, last: bool) -> Iterator[None]:
    """`last` says that no job which has yet to start needs these weights.

    Each user shares a lock on a marker file, in which it notes that it is fetching the weights, and
    that it is the last to start. So the claim outlasts a kill, and the last to end deletes them.
    """
    (repo, commit), files = download
    if not files:
        locate(repo, commit, weights=False)  # this machine may not have the index yet
    name = f"{repo.replace('/', '--')}@{commit}" + f"-{digest(files)[:16]}" * bool(files)
    path = cache_folder() / "fetched" / name
    with refusing_os_errors(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        marker = path.open("ab", buffering=0)
    with marker, droppable_downloads():
        fcntl.flock(marker, fcntl.LOCK_SH)
        marker.write(_FETCHING * (not download.is_here()) + _LAST * last)
        will_retry = False  # and go on with what has arrived
        try:
            yield
        except (TransientError, KeyboardInterrupt):
            will_retry = True
            raise
        finally:
            fcntl.flock(marker, fcntl.LOCK_UN)
            with suppress(BlockingIOError):
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _LAST in (notes := path.read_bytes()) and not will_retry:
                    if _FETCHING in notes:
                        drop_weights(download.folder, files)
                    marker.truncate(0)
