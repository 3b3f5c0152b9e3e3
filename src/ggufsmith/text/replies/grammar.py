"""Grammars for tool calls, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from ggufsmith.errors import Error
from ggufsmith.text.replies.forms import (
    MARK,
    SLOT_PATTERNS,
    CallForm,
    JsonArguments,
    ReplyFormat,
    TaggedArguments,
)
from ggufsmith.text.replies.schemas import branches, properties_of, top_level
from ggufsmith.text.replies.tools import Offer, Schema, Tool

# With free whitespace, a model that is hot or lost writes nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_JSON_LAYOUT |= {"json_allow_general_unicode_escapes": True}
_ANY_TEXT = "(?s:.*)"
_NOTES = {"type", "title", "description", "default", "examples", "deprecated", "$comment"}
# What a value that is not written as JSON can be held to.
_ENFORCED = {
    "string": {"const", "minLength", "maxLength", "pattern"},
    "array": {"const", "items", "minItems", "maxItems"},
    "object": {"const", "properties", "required", "additionalProperties", "$defs", "definitions"},
}


def json_rule(schema: Schema, strict: bool = True) -> str:
    """Unless it is `strict`, what llguidance cannot enforce is passed over."""
    options = _JSON_LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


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
            return (
                f"<[{self._ids[text]}]>"
                if text in self._ids
                else json.dumps(text, ensure_ascii=False)
            )

        return " ".join(map(piece, filter(None, MARK.split(marked)))) or '""'

    def calls(self, form: CallForm, offer: Offer) -> str:
        """From the first character that is no whitespace."""
        call = self.rule(" | ".join(self._call(form, tool) for tool in offer.tools))
        more = f"({self.literal(form.between)} {call})*" if form.between and offer.parallel else ""
        ending = f"{self.literal(form.end)} /\\s{{1,2}}/?"
        return self.rule(f"{self.literal(form.start.lstrip())} {call} {more} {ending}")

    def _call(self, form: CallForm, tool: Tool) -> str:
        if isinstance(own := form.arguments.of(tool.name), JsonArguments):
            before = self.literal(tool.name + own.before)
            arguments = self.rule(json_rule({**tool.parameters, "type": "object"}, tool.strict))
            return f"{before} {arguments} {self.literal(own.after)}"
        try:
            return _Tagged(self, own, tool).call()
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            cause = f"the parameters of {tool.name} cannot be enforced: {error}"
            raise Error(
                cause, "change that part" + ", or leave strict out" * tool.strict
            ) from error


class _Tagged:
    """One tool's arguments, each between tags."""

    def __init__(self, lark: Lark, tags: TaggedArguments, tool: Tool) -> None:
        self._lark, self._tags, self._tool = lark, tags, tool
        self._values: dict[str, str] = {}  # rules, by schema

    def call(self) -> str:
        tags, name, literal = self._tags, self._tool.name, self._lark.literal
        schema = top_level(self._tool)
        self._check(schema)
        some, may_be_none = self._members(schema, name + tags.first, tags.next, self._argument)
        options = [f"{some} {literal(tags.last)}"] if some else []
        return self._lark.rule(" | ".join(options + [literal(name + tags.none)] * may_be_none))

    def _members(
        self, schema: Schema, first: str, following: str, member: Callable[[str, Any], str]
    ) -> tuple[str, bool]:
        """One or more properties in their order, if there are any; and whether none will do.
        `member` gets all the text up to a key's end: as one literal, the lexer need not guess."""
        properties, required = properties_of(schema), schema.get("required", [])
        keys = sorted(properties, key=str.lower) if self._tags.sorts else list(properties)
        options: list[str] = []
        rest = '""'
        for key in reversed(keys):
            options = [] if key in required else options
            options.append(f"{member(first + key, properties[key])} {rest}")
            own = member(following + key, properties[key])
            rest = self._lark.rule(f"({own}){'' if key in required else '?'} {rest}")
        return self._lark.rule(" | ".join(options)) if options else "", not required

    def _argument(self, lead: str, schema: Any) -> str:
        tags, literal = self._tags, self._lark.literal
        (text_start, text_end), (other_start, other_end) = tags.text, tags.other
        if tags.quote:
            return f"{literal(lead + other_start)} {self._value(schema)}"
        options = branches(schema, self._tool.parameters)
        texts = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        if text_start == other_start and any("const" not in option for option in texts):
            # A free text may spell any other value too, which the parser then takes it for.
            texts, others = texts if len(options) == 1 else [{"type": "string"}], []
        rules = [f"{literal(lead + text_start)} {self._text(x, text_end)}" for x in texts]
        if others:
            value = self._json({"anyOf": others})
            rules.append(f"{literal(lead + other_start)} {value} {literal(other_end)}")
        if not rules:
            raise ValueError("a parameter allows no value")
        return self._lark.rule(" | ".join(rules))

    def _text(self, schema: Schema, end: str) -> str:
        """A string as it is, and then `end`, which it cannot hold."""
        lark = self._lark
        self._check(schema)
        if "const" in schema:
            return lark.literal(schema["const"] + end)
        plain = MARK.split(end)[0]
        length = f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})"
        conditions = [f"/{length}/"] if schema.keys() & {"minLength", "maxLength"} else []
        if pattern := schema.get("pattern"):
            conditions.append(f"/{regex_to_lark(_anywhere(pattern))}/")
        if conditions and plain == end:
            conditions.append(f"~/{regex_to_lark(_ANY_TEXT + _escaped(end) + _ANY_TEXT)}/")
        body = lark.rule(" & ".join(conditions) or f"/{_ANY_TEXT}/", terminal=True)
        if plain == end:
            return lark.rule(f"{body} {lark.literal(end)}", "[lazy]")
        whole = lark.rule(f"{body} {lark.literal(plain)}", terminal=True)
        return f"{whole} {lark.literal(end.removeprefix(plain))}"

    def _value(self, schema: Any) -> str:
        """In the notation with a quote of its own."""
        if (known := json.dumps(schema)) not in self._values:
            self._values[known] = name = self._lark.rule()
            options = branches(schema, self._tool.parameters)
            self._lark.complete(name, " | ".join(map(self._quoted, options)))
        return self._values[known]

    def _quoted(self, schema: Schema) -> str:
        quote, literal, kind = self._tags.quote, self._lark.literal, schema["type"]
        if kind == "string":
            return f"{literal(quote)} {self._text(schema, quote)}"
        if kind not in _ENFORCED:
            return self._json(schema)
        self._check(schema)
        if "const" in schema:
            return literal(_in_notation(schema["const"], quote))
        if kind == "array":
            item, least, most = (
                self._value(schema.get("items", {})),
                schema.get("minItems", 0),
                schema.get("maxItems"),
            )
            more = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
            items = f'{item} ("," {item}){more}' if most not in (0, 1) else item
            return '"[]"' if most == 0 else f'"[" ({items}){"" if least else "?"} "]"'
        if not schema.get("properties") and schema.get("additionalProperties", True) is not False:
            pair = f"/\\w[\\w .-]{{0,63}}:/ {self._value(schema.get('additionalProperties', {}))}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        if odd := [key for key in schema.get("properties", ()) if re.search("[:}]|^$", key)]:
            raise ValueError(f"this model cannot write the key {odd[0]!r:.40}")
        some, may_be_none = self._members(
            schema, "", ",", lambda lead, own: f"{literal(lead + ':')} {self._value(own)}"
        )
        members = some and (f"{some}?" if may_be_none else some)
        return f'"{{" {members} "}}"'

    def _json(self, schema: Schema) -> str:
        if (known := "%" + json.dumps(schema)) not in self._values:
            root = self._tool.parameters
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            rule = json_rule({**schema, **definitions}, self._tool.strict)
            self._values[known] = self._lark.rule(rule)
        return self._values[known]

    def _check(self, schema: Schema) -> None:
        others = schema.keys() - _NOTES - _ENFORCED[schema["type"]] - {"$schema"}
        if self._tool.strict and others:
            raise ValueError(
                f"this model's way of writing calls cannot keep to {min(others)!r:.40}"
            )


def _anywhere(pattern: str) -> str:
    """A schema's pattern need not match the whole text."""
    start = "" if pattern.startswith("^") else _ANY_TEXT
    end = "" if re.search(r"(?<!\\)\$$", pattern) else _ANY_TEXT
    return f"{start}(?:{pattern.removeprefix('^')[: None if end else -1]}){end}"


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _in_notation(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_in_notation(x, quote)}" for k, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_in_notation(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)
