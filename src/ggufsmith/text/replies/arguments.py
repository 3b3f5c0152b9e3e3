"""Reads a call's arguments, which a grammar has kept well formed, and passes them on as JSON."""

import json
from contextlib import suppress

from ggufsmith.text.replies.forms import JsonArguments, TaggedArguments
from ggufsmith.text.replies.reader import Reader, Reading, Sink, pattern_of
from ggufsmith.text.replies.schemas import branches, properties_of, top_level, type_of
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
    lead, ending, comma = form.first, form.none, "{"
    while True:
        starts = {
            lead + key + start: key for key in properties for start in (form.other[0], form.text[0])
        }
        if form.quote:
            starts = {lead + key + form.other[0]: key for key in properties}
        if (found := (yield from reader.one_of([ending, *starts]))) not in starts:
            sink("{}" if comma == "{" else "}")
            return
        key = starts[found]
        sink(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        if form.quote:
            yield from _in_notation(reader, form.quote, sink)
        else:
            start = found.removeprefix(lead + key)
            yield from _tagged(
                reader, form, start, branches(properties[key], tool.parameters), sink
            )
        lead, ending, comma = form.next, form.last, ", "


def _tagged(
    reader: Reader, form: TaggedArguments, start: str, options: list[Schema], sink: Sink
) -> Reading[None]:
    types = {option["type"] for option in options}
    if start != form.text[0] or "string" not in types:
        yield from _json(reader, sink)
        yield from reader.one_of([form.other[1]])
    elif start != form.other[0] or types == {"string"}:
        yield from _text(reader, form.text[1], sink)
    else:  # only the whole text tells whether it is a string
        pieces: list[str] = []
        reader.take((yield from reader.until([pattern_of(form.text[1])], pieces.append))[1])
        sink(json.dumps(_meant("".join(pieces), options), ensure_ascii=False))


def _meant(text: str, options: list[Schema]) -> object:
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_constant=int)  # which refuses NaN
        kinds = {type_of(value), "integer" if type(value) is int else ""} - {"string"}
        is_listed = any(option.get("const") == text for option in options)
        if not is_listed and any(option["type"] in kinds for option in options):
            json.dumps(value, allow_nan=False)
            return value
    return text


def _text(reader: Reader, end: str, sink: Sink) -> Reading[None]:
    sink('"')
    _, length = yield from reader.until(
        [pattern_of(end)], lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])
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
