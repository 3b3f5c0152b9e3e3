"""Turns a reference library's trouble with a checkpoint into one line."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import transformers

from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.errors import Error


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' advice, such as on faster kernels."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def blaming(checkpoint: Checkpoint, part: str, library: str = "transformers") -> Iterator[None]:
    """transformers raises every kind of error for a checkpoint that it does not like."""
    try:
        with quietly(), warnings.catch_warnings(action="ignore"):
            yield
    except (MemoryError, Error):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise Error(
            f"{library} {version(library)} cannot build its {part} ({cause})",
            f"correct the checkpoint, or try another version of {library}",
            file=checkpoint.source,
        ) from error
