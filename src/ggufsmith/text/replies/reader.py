"""Reads text that arrives in pieces. Its methods are generators, which yield to wait for more."""

import functools
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import regex

from ggufsmith.text.replies.forms import SLOT_PATTERNS

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACES = r"\s{0,16}"  # bounded, since what may belong to a marker is searched again and again


class Reader:
    def __init__(self) -> None:
        self.text = ""  # that has arrived, and is not yet read
        self.is_over = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self) -> Reading[str]:
        """The next character. At the end of the text this never returns."""
        while not self.text:
            yield
        return self.text[0]

    def skip_blank_lines(self) -> Reading[None]:
        """And a single space after them, but no indentation."""
        while True:
            blank = len(self.text) - len(self.text.lstrip())
            self.take(self.text.rfind("\n", 0, blank) + 1)
            if self.text.strip() or self.is_over:
                break
            yield
        self.take(self.text.startswith(" ") and not self.text.startswith("  "))

    def starts_with(self, patterns: Iterable[str]) -> Reading[tuple[str | None, int]]:
        """The pattern with the longest match, once no other can still match; and that length."""
        compiled = {pattern: _compiled(pattern) for pattern in patterns}
        while True:
            found = {
                p: m for p, own in compiled.items() if (m := own.match(self.text, partial=True))
            }
            ends = {pattern: match.end() for pattern, match in found.items() if not match.partial}
            if len(ends) == len(found) or self.is_over:
                best = max(ends, key=ends.__getitem__, default=None)
                return best, ends[best] if best is not None else 0
            yield

    def one_of(self, literals: Iterable[str]) -> Reading[str]:
        """Read the marked text that comes next. If none does, this never returns."""
        patterns = {pattern_of(literal): literal for literal in literals}
        pattern, length = yield from self.starts_with(patterns)
        while pattern is None:
            self.text = ""
            yield
        self.take(length)
        return patterns[pattern]

    def until(self, patterns: Iterable[str], sink: Sink) -> Reading[tuple[str, int]]:
        """Pass text on, up to the first match. Returns its pattern and length, and leaves it
        unread. If there is none, this never returns."""
        listed = list(patterns)
        any_of = _compiled("|".join(f"({pattern})" for pattern in listed) or "(?!)")
        while True:
            match = any_of.search(self.text, partial=not self.is_over)
            sink(self.take(match.start() if match else len(self.text)))
            if match and not match.partial:
                return listed[match.lastindex - 1], match.end() - match.start()
            yield


def pattern_of(marked: str) -> str:
    return "".join(SLOT_PATTERNS.get(character) or regex.escape(character) for character in marked)


_compiled = functools.lru_cache(maxsize=4096)(regex.compile)
