"""Compares a file's hyperparameters with those that converting its checkpoint gives."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ggufsmith import arch
from ggufsmith.arch.base import TRUE_ARCHITECTURE
from ggufsmith.arch.parts.gelu import GELU_KEY
from ggufsmith.container import Tensor, Weights
from ggufsmith.errors import Error, error_line
from ggufsmith.graph import Value

_NAME = "general.architecture"


def key_problems(file: Weights, expected: Weights) -> list[str]:
    """Keys are compared by meaning, so another converter's file may leave defaults out."""
    wanted = arch.from_weights(expected).metadata()
    try:
        found, problems = arch.from_weights(file).metadata(), []
    except Error as error:
        found = {name: file.metadata[name] for name in wanted if name in file.metadata}
        problems = [error_line(error.cause, error.way_out)]
    if found.get(_NAME) != wanted[_NAME]:
        return [f"{_NAME} is {_shown(found.get(_NAME))}, not {wanted[_NAME]}"]
    differing = {
        name: found.get(name)
        for name in wanted | found
        if _shown(found.get(name)) != _shown(wanted.get(name))
        if name != TRUE_ARCHITECTURE and not name.endswith(GELU_KEY)  # which no other converter has
    }
    lines = (
        f"{name} is {_shown(value)}, not {_shown(wanted.get(name))}"
        for name, value in differing.items()
        if name.endswith(".context_length") or _changes_the_model(expected, {name: value})
    )
    return [*lines, *problems]


def _changes_the_model(weights: Weights, keys: Mapping[str, Any]) -> bool:
    changed = {name: x for name, x in (weights.metadata | dict(keys)).items() if x is not None}
    try:
        return _settings(weights) != _settings(replace(weights, metadata=changed))
    except Error:
        return True


def _settings(weights: Weights) -> list[object]:
    """All that the ops compute by, beside their operands and their weights."""
    context = arch.from_weights(weights).context
    return [
        _shown(None if name == "window" and (value or 0) >= context else value)
        for op in arch.trace(weights).ops
        for name, value in {"": type(op), **vars(op)}.items()
        if not isinstance(value, Value | Tensor)
    ]


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return str(np.float32(value))  # as it is stored
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    return "absent" if value is None else str(value)
