"""The release of transformers that conversion follows, and what to say about an earlier one."""

from importlib.metadata import version

from ggufsmith.errors import Error
from ggufsmith.quantities import release_of

_FOLLOWED = (5, 27)
UPGRADE = "run pip install 'transformers>={}.{}'".format(*_FOLLOWED)


class EarlyReferenceError(Error):
    """No verdict on the file: the installed transformers is what cannot be trusted."""


def is_early() -> bool:
    """Such a release lacks some families, picks other tokenizers, and misreads some files."""
    return release_of(version("transformers")) < _FOLLOWED


def too_early(fault: str, file: object = None) -> Error:
    cause = f"cannot verify with transformers {version('transformers')}, which {fault}"
    return EarlyReferenceError(cause, UPGRADE, file=file)
