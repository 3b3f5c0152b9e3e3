"""The files that one piece of work has read: no output may land on them, and none may change.

The readers note each file that they open, so a command need not know which files a model has.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ggufsmith.errors import Error


class _Inputs:
    def __init__(self) -> None:
        self.names: dict[tuple[int, int], Path] = {}  # by device and inode, which all links share
        self.versions: dict[Path, tuple[int, int]] = {}  # size and time, when it was first read
        self.replaceable: dict[Path, tuple[int, ...]] = {}  # with the stamp of the file there


_current: ContextVar[_Inputs | None] = ContextVar("inputs", default=None)


@contextmanager
def tracking_inputs() -> Iterator[None]:
    """Covers what this thread opens in the block. Inside another such block, it joins that one."""
    token = _current.set(_current.get() or _Inputs())
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def untracked() -> Iterator[None]:
    """For reading an earlier run's output, which this run may replace."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def note_input(path: Path, status: os.stat_result, *, watch: bool = True) -> None:
    """Without `watch` the file may change meanwhile, since it need not agree with any other."""
    if inputs := _current.get():
        inputs.names.setdefault((status.st_dev, status.st_ino), path)
        if watch and stat.S_ISREG(status.st_mode):  # writing to a pipe moves its time too
            inputs.versions.setdefault(path, file_version(status))


def protect(paths: Iterable[Path]) -> None:
    """Files that belong to an input, though they may never be read."""
    for path in paths if _current.get() else ():
        with suppress(OSError, ValueError):
            note_input(path, path.stat(), watch=False)


def allow_replacing(paths: Iterable[Path]) -> None:
    """Files that an earlier run of the same work wrote: they need no --force.

    This holds for the files that are there now, and not for others that take their names.
    """
    if inputs := _current.get():
        for path in paths:
            with suppress(OSError, ValueError):
                inputs.replaceable[path.absolute()] = _stamp(path)


def is_replaceable(path: Path) -> bool:
    with suppress(OSError):
        inputs = _current.get()
        return inputs is not None and inputs.replaceable.get(path.absolute()) == _stamp(path)
    return False


def release_input(path: Path) -> None:
    """For a rewrite in place, whose output is meant to land on this input."""
    if inputs := _current.get():
        status = path.stat()
        inputs.names.pop((status.st_dev, status.st_ino), None)


def input_at(path: Path) -> Path | None:
    """The name under which the file at `path` was read, if it was."""
    with suppress(OSError, ValueError):
        inputs, status = _current.get(), path.stat()
        name = inputs.names.get((status.st_dev, status.st_ino)) if inputs else None
        if name and name.samefile(path):  # a deleted file's inode is used again
            return name
    return None


def check_inputs_unchanged() -> None:
    """By name, since shards that are replaced one by one each stay whole, and mix two models.

    A file that is only gone, as when a trainer deletes its older checkpoints, mixes nothing.
    """
    inputs = _current.get()
    for path, version in inputs.versions.items() if inputs else ():
        with suppress(OSError):
            if file_version(path.stat()) != version:
                way_out = "run this again when nothing is saving to it, or on a copy"
                raise Error("it changed while it was being read", way_out, file=path)


def _stamp(path: Path) -> tuple[int, ...]:
    return (status := path.lstat()).st_ino, *file_version(status)


def file_version(status: os.stat_result) -> tuple[int, int]:
    """What a write changes."""
    return status.st_size, status.st_mtime_ns
