"""JSON schemas, as far as a grammar for a tool's arguments has to look into them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ggufsmith.errors import Error
from ggufsmith.text.replies.tools import Schema, Tool

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}
_JOINING = {"anyOf", "oneOf", "$ref"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}
_NUMBER_RULES = {
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "enum",
    "const",
}
TEXT_RULES = {"const", "minLength", "maxLength", "pattern"}  # that a grammar holds a string to
_LARGEST = 9 * 10**18
DEFINITIONS = ("$defs", "definitions")
_MOST_BRANCHES, _MOST_TRIED = 1000, 100
# Templates print a bare value as Python does, and so their models may write it.
PYTHON_WORDS = {"True": True, "False": False, "None": None}


def plain(schema: Any, what: str) -> Any:
    """A pydantic model's schema, or a copy of one, in which `closed` may write."""
    try:
        given = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        copy = json.loads(json.dumps(given, allow_nan=False))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{what} may hold only what JSON can ({error})") from error
    if not isinstance(copy, dict):
        raise Error(f"{what} cannot be {schema!r:.40}", "give a dict or a pydantic model")
    return copy


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """What lists properties is an object and gets no others, unless it says so: nobody wants them.
    Where several schemas describe one object, each may list only some, and all stay open.
    And a whole number without bounds fits 64 bits, or a small model may never end it."""
    parts = list(_parts(schema))
    for part in parts:
        if part.get("type") == "integer" and not part.keys() & _NUMBER_RULES:
            part |= {"minimum": -_LARGEST, "maximum": _LARGEST}
    if not any("allOf" in x or ("properties" in x and x.keys() & _JOINING) for x in parts):
        for part in parts:
            listed, required = part.get("properties"), part.get("required", [])
            if not (listed and isinstance(listed, dict) and isinstance(required, list)):
                continue
            if not part.keys() & {"type", "enum", "const"}:
                part["type"] = "object"
            if not part.keys() & _OPENING and all(str(key) in listed for key in required):
                part["additionalProperties"] = False
    return schema


def as_parameters(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool's. The required keys lead, so that writing one rules out no other."""
    listed, required = schema.get("properties"), schema.get("required")
    if listed == {} and not required:
        return {"additionalProperties": False} | schema
    if isinstance(listed, dict) and isinstance(required, list):
        schema["properties"] = dict(
            sorted(listed.items(), key=lambda item: item[0] not in required)
        )
    return closed(schema)


def loosened(parameters: Schema, works: Callable[[Schema], bool]) -> Schema:
    """Only the properties and which are required; and of each, its schema only if that `works`."""
    listed, required = parameters.get("properties"), parameters.get("required")
    listed = listed if isinstance(listed, dict) else {}
    required = [key for key in listed if isinstance(required, list) and key in required]
    shared = {key: parameters[key] for key in DEFINITIONS if key in parameters}
    kept: dict[str, Any] = {
        key: own
        if index < _MOST_TRIED and works(shared | {"properties": {key: own}, "required": [key]})
        else {}
        for index, (key, own) in enumerate(listed.items())
    }
    return shared | {"properties": kept, "required": required, "additionalProperties": not kept}


def is_free_text(branch: Schema) -> bool:
    return branch["type"] == "string" and not branch.keys() & TEXT_RULES


def any_of(options: Sequence[Schema], root: Schema) -> Schema:
    """Parts of `root` as a schema of their own."""
    return {"anyOf": options} | {key: root[key] for key in DEFINITIONS if key in root}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type`. An `enum` gives `const`s."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        if (own := waiting.pop()) is False:
            continue
        own = dict(own) if isinstance(own, Mapping) else {}
        if "$ref" in own:
            target = _referred(own.pop("$ref"), root)
            waiting.append({**target, **own})
        elif len(own.get("allOf", ())) == 1:
            waiting.append({**own.pop("allOf")[0], **own})
        elif key := next((key for key in ("anyOf", "oneOf") if key in own), None):
            options = own.pop(key)
            waiting += [own | x if isinstance(x, dict) else x and own for x in reversed(options)]
        elif "const" in own or "enum" in own:
            values = [own["const"]] if "const" in own else own["enum"]
            found += [{"type": type_of(value), "const": value} for value in values]
        else:
            implied = "object" if "properties" in own else "array" if "items" in own else None
            types = own.get("type") or implied or list(dict.fromkeys(_TYPES.values()))
            found += [own | {"type": x} for x in ([types] if isinstance(types, str) else types)]
    raise ValueError("a $ref leads back to itself, or there are too many alternatives")


def top_level(tool: Tool) -> Schema:
    options = branches({**tool.parameters, "type": "object"}, tool.parameters)
    if len(options) != 1:
        raise ValueError("this model's way of writing calls takes no anyOf or oneOf at the top")
    return options[0]


def properties_of(schema: Schema) -> dict[str, Any]:
    """With those that are required, and not described."""
    listed = schema.get("properties", {})
    return {**listed, **{key: True for key in schema.get("required", []) if key not in listed}}


def _referred(reference: str, root: Schema) -> Schema:
    if not reference.startswith("#"):
        raise ValueError(f"the $ref {reference!r:.60} is outside the schema")
    found: Any = root
    for step in filter(None, reference[1:].split("/")):
        parts = dict(enumerate(found)) if isinstance(found, list) else found
        key = int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
        if not isinstance(found := parts.get(key), Mapping | list):
            raise ValueError(f"the $ref {reference!r:.60} leads nowhere")
    return dict(found)


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, dict):
            yield part
            for key, inner in part.items():
                if key in ("properties", *DEFINITIONS) and isinstance(inner, dict):
                    waiting += inner.values()
                elif key in ("items", "prefixItems", "additionalProperties", "allOf", *_JOINING):
                    waiting.append(inner)
