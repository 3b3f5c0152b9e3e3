"""Deletes the weights that a batch downloaded, and never those that were in the cache before."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ggufsmith.checkpoint.hub import Origin, drop_weights, droppable_downloads, has_weights, locate
from ggufsmith.errors import TransientError
from ggufsmith.files import refusing_os_errors
from ggufsmith.machine import cache_folder

_FETCHING, _LAST = b"f", b"l"


@contextmanager
def borrowed(download: Origin, last: bool) -> Iterator[None]:
    """`last` says that no job which has yet to start needs these weights.

    Each user shares a lock on a marker file, in which it notes that it is fetching the weights, and
    that it is the last to start. So the claim outlasts a kill, and the last to end deletes them.
    """
    folder = locate(*download, weights=False)
    path = cache_folder() / "fetched" / f"{download.repo.replace('/', '--')}@{download.commit}"
    with refusing_os_errors(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        marker = path.open("ab", buffering=0)
    with marker, droppable_downloads():
        fcntl.flock(marker, fcntl.LOCK_SH)
        marker.write(_FETCHING * (not has_weights(folder)) + _LAST * last)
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
                        drop_weights(folder)
                    marker.truncate(0)
