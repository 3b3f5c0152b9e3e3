"""Deletes the weights that a batch downloaded, and never those that were in the cache before."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ggufsmith.checkpoint.hub import Origin, drop_weights, has_weights, locate
from ggufsmith.errors import TransientError
from ggufsmith.files import explained
from ggufsmith.machine import cache_folder


@contextmanager
def borrowed(download: Origin, last: bool) -> Iterator[None]:
    """`last` says that no job which has yet to start needs these weights.

    Each user shares a lock on a marker file, which is not empty if a batch fetched the weights. So
    the claim outlasts a killed run, and a job that is still reading keeps them from being deleted.
    """
    folder = locate(*download, weights=False)
    path = cache_folder() / "fetched" / f"{download.repo.replace('/', '--')}@{download.commit}"
    with explained(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        marker = path.open("ab", buffering=0)
    with marker:
        fcntl.flock(marker, fcntl.LOCK_SH)
        if not has_weights(folder):
            marker.write(b".")
        try:
            yield
        except (TransientError, KeyboardInterrupt):
            last = False  # the next try goes on with what has arrived
            raise
        finally:
            fcntl.flock(marker, fcntl.LOCK_UN)
            with suppress(BlockingIOError):
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if last and path.stat().st_size:
                    drop_weights(folder)
                    marker.truncate(0)
