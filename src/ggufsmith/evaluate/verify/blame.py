"""Turns a reference library's trouble with a checkpoint into one line."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.errors import Error


@contextmanager
def blaming(checkpoint: Checkpoint, part: str) -> Iterator[None]:
    """transformers raises every kind of error for a checkpoint that it does not like."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise Error(
            f"transformers {transformers.__version__} cannot build its {part} ({cause})",
            "correct the checkpoint, or try another version of transformers",
            file=checkpoint.source,
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
