"""How the package tells its user that something is wrong."""

import importlib
import logging
import re
import shlex
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

log = logging.getLogger("ggufsmith")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def error_line(cause: str, way_out: str = "", file: object = None) -> str:
    """`file: cause; way out`, which is safe to print."""
    return printable(("" if file is None else f"{file}: ") + cause + (way_out and f"; {way_out}"))


class Error(Exception):
    """Base of every error that bad input causes. As a string, it is its `error_line`.

    `message` is the cause. `file` is whatever the user calls the input: a path, a repo, an address.
    """

    parts: Sequence["Error"] = ()  # where the message joins several

    def __init__(self, message: str, way_out: str = "", *, file: object = None) -> None:
        self.cause, self.way_out, self.file = message, way_out, file
        super().__init__(error_line(message, way_out, file))


class TransientError(Error):
    """Trouble that may pass, such as a lost connection: the same call is worth another try."""


class Problems:
    """Gathers the error of each `with problems:` block, so that one run reports them all."""

    def __init__(self) -> None:
        self.errors: list[Error] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Error):
            self.errors += error.parts or [error]
        return isinstance(error, Error)

    def raise_any(self) -> None:
        messages = list(dict.fromkeys(map(str, self.errors)))
        if len(messages) == 1:
            raise self.errors[0]
        if messages:
            numbered = [f"({number}) {text}" for number, text in enumerate(messages, 1)]
            several = Error(f"{len(messages)} problems: {listed(numbered, 8, ' ')}")
            several.parts = self.errors
            raise several


def warn(message: str) -> None:
    """Report, in one line, something that the user should know but that stops nothing."""
    log.warning("%s", printable(message))


@contextmanager
def notices() -> Iterator[list[str]]:
    """Collect this thread's warnings in a block, and show none of them."""
    messages: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        messages.append(record.getMessage())
        return False

    log.filters.insert(0, collect)
    try:
        yield messages
    finally:
        log.removeFilter(collect)


@contextmanager
def held_notices() -> Iterator[None]:
    """Show a block's warnings only if it succeeds, so that a refusal stands alone."""
    with notices() as messages:
        yield
    for message in messages:
        warn(message)


def listed(items: Sequence[str], most: int = 4, separator: str = ", ") -> str:
    """Join the first few items, and count the rest."""
    rest = f"{separator}and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest


def refuse_unknown_keywords(given: Collection[str], known: Collection[str]) -> None:
    """As Python itself does for a function that has no **options."""
    if unknown := sorted(set(given) - set(known)):
        from difflib import get_close_matches

        near = "".join(f"; did you mean {n!r}?" for n in get_close_matches(unknown[0], known, 1))
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}{near}")


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs {module} ({error})", way_to_install(extra)) from error


def way_to_install(extra: str) -> str:
    """One who installed a wheel or from a git URL has no source folder."""
    from importlib.metadata import requires

    parts = (line.partition(";") for line in requires("ggufsmith") or ())
    needed = [name.strip() for name, _, marker in parts if extra in re.findall(r"\w+", marker)]
    command = shlex.join([sys.executable, "-m", "pip", "install", *needed])
    return f"run pip install '.[{extra}]' in ggufsmith's source folder, or anywhere: {command}"
