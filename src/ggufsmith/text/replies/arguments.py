"""Reads a call's arguments, which a grammar has kept well formed, and passes them on as JSON."""

import json
import sys
from contextlib import suppress
from typing import Any

from ggufsmith.text.replies.forms import JsonArguments, TaggedArguments
from ggufsmith.text.replies.reader import Reader, Reading, Sink, pattern_of
from ggufsmith.text.replies.schemas import PYTHON_WORDS, any_of, branches, properties_of, top_level
from ggufsmith.text.replies.tools import Schema, Tool


def read_arguments(
    reader: Reader, form: JsonArguments | TaggedArguments, tool: Tool, sink: Sink
) -> Reading[None]:
    """From after the tool's name. The JSON is whole when this returns."""
    if isinstance(form, JsonArguments):
        yield from reader.one_of([form.before])
        yield from _json(reader, sink)
        return
    properties = properties_of(top_level(tool))
    openings = [form.other[0]] if form.quote else [form.other[0], form.text[0]]
    lead, ending, comma = form.first, form.none, "{"
    while True:
        starts = {lead + key + opening: key for key in properties for opening in openings}
        if (found := (yield from reader.one_of([ending, *starts]))) not in starts:
            sink("{}" if comma == "{" else "}")
            return
        key = starts[found]
        sink(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        if form.quote:
            yield from _in_notation(reader, form.quote, sink)
        else:
            options = branches(properties[key], tool.parameters)
            opening = found.removeprefix(lead + key)
            yield from _tagged(reader, form, opening, options, tool.parameters, sink)
        lead, ending, comma = form.next, form.last, ", "


def _tagged(
    reader: Reader,
    form: TaggedArguments,
    opening: str,
    options: list[Schema],
    root: Schema,
    sink: Sink,
) -> Reading[None]:
    others = [option for option in options if option["type"] != "string"]
    if opening != form.text[0] or others == options:
        if (yield from reader.peek()).isupper():
            sink(json.dumps(PYTHON_WORDS[(yield from reader.one_of(PYTHON_WORDS))]))
        else:
            yield from _json(reader, sink)
        yield from reader.one_of([form.other[1]])
    elif opening != form.other[0] or not others:
        yield from _text(reader, form.text[1], sink)
    else:  # only the whole text tells whether it is a string
        pieces: list[str] = []
        reader.take((yield from reader.until(_closings(form.text[1]), pieces.append))[1])
        text = "".join(pieces)
        is_listed = any(option.get("const") == text for option in options)
        value = text if is_listed else _meant(text, any_of(others, root))
        sink(json.dumps(value, ensure_ascii=False))


def _meant(text: str, others: Schema) -> object:
    from ggufsmith.text.replies.lark import fits

    with suppress(ValueError, RecursionError):
        value = PYTHON_WORDS[text] if text in PYTHON_WORDS else loaded(text)
        if not isinstance(value, str) and fits(value, others):
            return value
    return text


def loaded(text: str) -> Any:
    """JSON has numbers of any size. One too large for a float becomes the largest float."""

    def real(digits: str) -> float:
        return min(max(float(digits), -sys.float_info.max), sys.float_info.max)

    def whole(digits: str) -> float:
        return int(digits) if len(digits) < sys.float_info.max_10_exp else real(digits)

    return json.loads(text, parse_float=real, parse_int=whole, parse_constant=int)  # no NaN


def _closings(end: str) -> list[str]:
    return [pattern_of(end), pattern_of(end.lstrip())]


def _text(reader: Reader, end: str, sink: Sink) -> Reading[None]:
    sink('"')
    _, length = yield from reader.until(
        _closings(end), lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])
    )
    reader.take(length)
    sink('"')


def _json(reader: Reader, sink: Sink) -> Reading[None]:
    """One value that is no string."""
    if (yield from reader.peek()) not in "[{":
        yield from reader.until([r"[^\w.+-]"], sink)
        return
    depth, is_quoted = 0, False
    while True:
        _, length = yield from reader.until([r'\\.|"' if is_quoted else r'[\[\]{}"]'], sink)
        sink(found := reader.take(length))
        is_quoted ^= found == '"'
        depth += (found in "[{") - (found in "]}")
        if not depth:
            return


def _in_notation(reader: Reader, quote: str, sink: Sink) -> Reading[None]:
    """One value whose strings are in `quote`, and whose keys are bare."""
    closers: list[str] = []
    while True:
        if closers[-1:] == ["}"] and (yield from reader.peek()) != "}":
            yield from _text(reader, ":", sink)
            sink(": ")
        first = yield from reader.peek()
        if first in "[{":
            sink(reader.take(1))
            closers.append("]" if first == "[" else "}")
            continue
        if first == quote[0]:
            yield from reader.one_of([quote])
            yield from _text(reader, quote, sink)
        elif first not in "]}":
            yield from _json(reader, sink)
        while closers and (yield from reader.peek()) == closers[-1]:
            reader.take(1)
            sink(closers.pop())
        if not closers:
            return
        reader.take(1)
        sink(", ")
