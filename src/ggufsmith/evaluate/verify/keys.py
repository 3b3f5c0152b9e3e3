"""Compares a file's hyperparameters with those that converting its checkpoint gives."""

from typing import Any

import numpy as np

from ggufsmith import arch
from ggufsmith.arch.base import TRUE_ARCHITECTURE
from ggufsmith.container import Weights
from ggufsmith.errors import Error, error_line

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
    idle = {TRUE_ARCHITECTURE, f"{wanted[_NAME]}.rope.freq_base_swa"}  # the second only repeats
    if wanted.get(f"{wanted[_NAME]}.rope.scaling.type") != "yarn":
        idle.add(f"{wanted[_NAME]}.rope.scaling.original_context_length")
    differing = (
        f"{name} is {_shown(found.get(name))}, not {_shown(wanted.get(name))}"
        for name in wanted | found
        if _shown(found.get(name)) != _shown(wanted.get(name)) and name not in idle
    )
    return [*differing, *problems]


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return str(np.float32(value))  # as it is stored
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    return "absent" if value is None else str(value)
