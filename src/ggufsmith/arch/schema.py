"""Holds the values of a JSON file that people edit to the types that its reader expects.

A schema is one of:

    bool, int, float, str    a value of that type
    list, dict               a container, whatever it holds
    None                     a null
    [schema]                 a list of those
    {name: schema}           an object, with "*" for every other name; names may be absent
    (schema, ...)            any of them
"""

import json
import math
from contextlib import suppress
from typing import Any

from ggufsmith.errors import Error

Schema = Any

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list in brackets",
    dict: "an object in braces",
}
_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def conformed(
    value: Any, schema: Schema, source: object, key: str = "", *, loose: bool = False
) -> Any:
    """`value` with each part in its type, or an error that names the part.

    Another type passes where Python's libraries would act on it as it was meant: 4096.0, or 0 for
    false. They take the text "false" for true, so nobody can tell which the model has run with.
    With `loose`, all that `meant` can read passes.
    """
    choices = schema if isinstance(schema, tuple) else (schema,)
    kinds = {type(each) if isinstance(each, list | dict) else each: each for each in choices}
    kind = None if value is None else type(value)
    if kind in kinds and (kind is not float or math.isfinite(value)):
        inner = kinds[kind]
        if isinstance(inner, list):
            items = enumerate(value)
            return [conformed(x, inner[0], source, f"{key}[{i}]", loose=loose) for i, x in items]
        return _with_fields(value, inner, source, key, loose) if isinstance(inner, dict) else value
    readings = [found for each in kinds if (found := meant(value, each)) is not None]
    for found in readings:
        if loose or kind in (int, float) or (found is True and kind is str):
            return found
    if value in ([], {}) and (other := dict if value == [] else list) in kinds:
        return other()
    if list in kinds and kind is str and not readings:
        with suppress(Error):
            readings.append(conformed([value], kinds[list], source))
    covered = (None, int) if float in kinds else (None,)
    nouns = " or ".join(_NOUNS[each] for each in kinds if each not in covered)
    way_out = f"write {_shown(readings[0])}" if readings else "correct it"
    raise Error(f"{key:.200} is {_shown(value)}, not {nouns}", way_out, file=source)


def meant(value: Any, kind: Any) -> Any:
    """The `kind` that a value plainly stands for, as "0.7", "no" and [2] do; or else None."""
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if type(value) is str and kind in (bool, int, float):
        if (word := value.strip().lower()) in _WORDS:
            return _WORDS[word] if kind is bool else None
        with suppress(ValueError):
            value = float(word)
    if type(value) in (int, float) and abs(value) < 1e308:  # which NaN is not
        is_exact = {bool: value in (0, 1), int: value % 1 == 0, float: True}.get(kind)
        return kind(value) if is_exact else None
    return value if type(value) is kind and kind in (bool, str) else None


def _with_fields(
    values: dict[str, Any], schema: dict[str, Schema], source: object, key: str, loose: bool
) -> dict[str, Any]:
    result, others = dict(values), schema.get("*", ...)
    for name, value in values.items():
        own = schema.get(name, others)
        # Most values are right, and a file may hold a million.
        if own is not ... and (type(value) is not own or own is float):
            path = f"{key}.{name}" if key else name
            result[name] = conformed(value, own, source, path, loose=loose)
    return result


def _shown(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.60}"
