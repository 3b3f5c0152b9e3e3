"""Writes grammars in llguidance's dialect of Lark."""

import functools
import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from ggufsmith.text.replies.forms import MARK, SLOT_PATTERNS, ReplyFormat
from ggufsmith.text.replies.tools import Schema

# With free whitespace, a model that is hot or lost writes nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_JSON_LAYOUT |= {"json_allow_general_unicode_escapes": True}


class Lark:
    """Collects rules. Each method returns an expression for use in another."""

    def __init__(self, format: ReplyFormat | None = None) -> None:
        self._ids = {mark: id for id, mark in format.marks.items()} if format else {}
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str = "", attributes: str = "", terminal: bool = False) -> str:
        name = f"{'T' if terminal else 'r'}{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {body}")
        return name

    def complete(self, name: str, body: str) -> None:
        """A rule that was named early, so that it could refer to itself."""
        self._lines[int(name[1:])] += body

    def literal(self, marked: str) -> str:
        def piece(text: str) -> str:
            if text in SLOT_PATTERNS:
                return f"/{SLOT_PATTERNS[text]}/"
            if text in self._ids:
                return f"<[{self._ids[text]}]>"
            return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

        return " ".join(map(piece, filter(None, MARK.split(marked)))) or '""'


def json_rule(schema: Schema, strict: bool = True) -> str:
    """Unless it is `strict`, keywords that llguidance lacks are passed over."""
    options = _JSON_LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def escaped(text: str) -> str:
    """For a pattern."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def fits(value: Any, schema: Schema) -> bool:
    """Whether a grammar for the schema could have written the value."""
    matcher = LLMatcher(_bytes(), f"start: {json_rule(schema, strict=False)}", log_level=0)
    text = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
