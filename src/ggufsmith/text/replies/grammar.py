"""The grammar of a reply's tool calls."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from llguidance import regex_to_lark

from ggufsmith.errors import Error
from ggufsmith.text.replies.forms import MARK, CallForm, JsonArguments, TaggedArguments
from ggufsmith.text.replies.lark import Lark, escaped, json_rule
from ggufsmith.text.replies.schemas import (
    DEFINITIONS,
    PYTHON_WORDS,
    TEXT_RULES,
    any_of,
    branches,
    is_free_text,
    properties_of,
    top_level,
    type_of,
)
from ggufsmith.text.replies.tools import Offer, Schema, Tool

_MOST_IN_ANY_ORDER = 6  # arguments; it takes a rule for each set of them
_ANY_TEXT = "(?s:.*)"
_NOTES = {"type", "title", "description", "default", "examples", "deprecated", "$comment"}
# What a value that is not written as JSON can be held to.
_ENFORCED = {
    "string": TEXT_RULES,
    "array": {"const", "items", "minItems", "maxItems"},
    "object": {"const", "properties", "required", "additionalProperties", *DEFINITIONS},
}


def calls_rule(lark: Lark, form: CallForm, offer: Offer) -> str:
    """From the first character that is no whitespace."""
    call = lark.rule(" | ".join(_call(lark, form, tool) for tool in offer.tools))
    more = f"({lark.literal(form.between)} {call})*" if form.between and offer.parallel else ""
    ending = f"{lark.literal(form.end)} /\\s{{1,2}}/?"
    return lark.rule(f"{lark.literal(form.start.lstrip())} {call} {more} {ending}")


def _call(lark: Lark, form: CallForm, tool: Tool) -> str:
    if isinstance(own := form.arguments.of(tool.name), JsonArguments):
        arguments = lark.rule(json_rule({**tool.parameters, "type": "object"}, tool.strict))
        return f"{lark.literal(tool.name + own.before)} {arguments} {lark.literal(own.after)}"
    try:
        return _Tagged(lark, own, tool).call()
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "they are no sound JSON schema"
        way_out = "change that part" + ", or leave strict out" * tool.strict
        raise Error(
            f"the parameters of {tool.name} cannot be enforced: {cause}", way_out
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
        """One or more properties, if there are any; and whether none will do.
        `member` gets all the text up to a key's end: as one literal, the lexer need not guess."""
        properties, required = properties_of(schema), schema.get("required", [])
        keys = sorted(properties, key=str.lower) if self._tags.sorts else list(properties)

        @cache
        def written(lead: str, key: str) -> str:
            return self._lark.rule(member(lead + key, properties[key]))

        @cache
        def one_of(lead: str, left: frozenset[str]) -> str:
            ways = (f"{written(lead, key)} {after(left - {key})}" for key in keys if key in left)
            return self._lark.rule(" | ".join(ways))

        def after(left: frozenset[str]) -> str:
            return one_of(following, left) + "?" * left.isdisjoint(required) if left else ""

        if 0 < len(keys) <= _MOST_IN_ANY_ORDER and not self._tags.sorts:
            return one_of(first, frozenset(keys)), not required
        options: list[str] = []
        rest = '""'
        for key in reversed(keys):
            options = [] if key in required else options
            options.append(f"{written(first, key)} {rest}")
            rest = self._lark.rule(f"{written(following, key)}{'?' * (key not in required)} {rest}")
        return self._lark.rule(" | ".join(options)) if options else "", not required

    def _argument(self, lead: str, schema: Any) -> str:
        tags, literal = self._tags, self._lark.literal
        (text_start, text_end), (other_start, other_end) = tags.text, tags.other
        if tags.quote:
            return f"{literal(lead + other_start)} {self._value(schema)}"
        options = branches(schema, self._tool.parameters)
        texts = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        rules = [f"{literal(lead + text_start)} {self._text(x, text_end)}" for x in texts]
        # A free text may spell any other value too, which the parser then takes it for.
        if others and not (text_start == other_start and any(map(is_free_text, texts))):
            words = [
                literal(word)
                for word, value in PYTHON_WORDS.items()
                if any(
                    x["type"] == type_of(value) and x.get("const", value) is value for x in others
                )
            ]
            value = " | ".join([self._json(*others), *words])
            rules.append(f"{literal(lead + other_start)} ({value}) {literal(other_end)}")
        if not rules:
            raise ValueError("a parameter allows no value")
        return self._lark.rule(" | ".join(rules))

    def _text(self, schema: Schema, end: str) -> str:
        """A string as it is, and then `end`, which it cannot hold."""
        lark = self._lark
        self._check(schema)
        if "const" in schema:
            return lark.literal(schema["const"] + end)
        # Models sometimes leave out the line break before a closing tag.
        end = end.lstrip() if is_free_text(schema) else end
        plain = MARK.split(end)[0]
        length = f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})"
        conditions = [f"/{length}/"] if schema.keys() & {"minLength", "maxLength"} else []
        if pattern := schema.get("pattern"):
            conditions.append(f"/{regex_to_lark(_anywhere(pattern), 'dw')}/")
        if conditions and plain == end:
            conditions.append(f"~/{regex_to_lark(_ANY_TEXT + escaped(end.lstrip()) + _ANY_TEXT)}/")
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
        if kind not in ("array", "object"):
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
            pair = f"/[^:{{}}<\\n]{{1,64}}:/ {self._value(schema.get('additionalProperties', {}))}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        if odd := [key for key in schema.get("properties", ()) if re.search("[:}]|^$", key)]:
            raise ValueError(f"this model cannot write the key {odd[0]!r:.40}")
        some, may_be_none = self._members(
            schema, "", ",", lambda lead, own: f"{literal(lead + ':')} {self._value(own)}"
        )
        members = some and (f"{some}?" if may_be_none else some)
        return f'"{{" {members} "}}"'

    def _json(self, *options: Schema) -> str:
        if (known := "%" + json.dumps(options)) not in self._values:
            rule = json_rule(any_of(options, self._tool.parameters), self._tool.strict)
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


def _in_notation(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_in_notation(x, quote)}" for k, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_in_notation(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)
