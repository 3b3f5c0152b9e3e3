"""Compares what a file holds with what converting its checkpoint gives, to name what is wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggufsmith import arch
from ggufsmith.arch.base import TRUE_ARCHITECTURE
from ggufsmith.container import Tensor, Weights
from ggufsmith.errors import Error, error_line
from ggufsmith.evaluate.verify import limits
from ggufsmith.evaluate.verify.report import Check
from ggufsmith.progress import PhaseProgress
from ggufsmith.quant.codec import floats

_NAME = "general.architecture"
_LEAST_SIZE = 1e-3  # of a weight, for relative errors: the f16 scales of smaller ones are coarse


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


def check_tensors(file: Weights, expected: Weights, progress: PhaseProgress) -> Check:
    problems = [f"{name} is missing" for name in expected.tensors if name not in file.tensors]
    for done, (name, tensor) in enumerate(file.tensors.items()):
        progress(done, len(file.tensors))
        source = source_of(name, expected)
        if source is None:
            problems.append(f"{name} is not in the checkpoint")
        elif source.shape != tensor.shape:
            problems.append(f"{name} has the shape {list(tensor.shape)}, not {list(source.shape)}")
        else:
            problems += _departures(tensor, source)
    return Check.of("tensors", problems, f"all {len(file.tensors)} are within their types' error")


def source_of(name: str, expected: Weights) -> Tensor | None:
    """A file may store a tied head all the same."""
    tied = expected.tensors["token_embd.weight"] if name == "output.weight" else None
    return expected.tensors.get(name, tied)


def _departures(tensor: Tensor, source: Tensor) -> Iterator[str]:
    errors, sizes = np.empty((2, tensor.rows))  # squared, for each row
    with np.errstate(all="ignore"):  # damage makes any float
        for start, stop in tensor.row_blocks():
            wanted = floats(source, start, stop)
            errors[start:stop] = np.square(floats(tensor, start, stop) - wanted).sum(1)
            sizes[start:stop] = np.square(wanted).sum(1)
        sizes = np.maximum(sizes, tensor.width * _LEAST_SIZE**2)
        whole, by_row = np.sqrt(errors.sum() / sizes.sum()), np.sqrt(errors / sizes)
    noise, worst = limits.noise(tensor.type, source.type), int(by_row.argmax())
    for where, error, limit in (
        (tensor.name, whole, limits.tensor_limit(noise)),
        (f"row {worst} of {tensor.name}", by_row[worst], limits.row_limit(noise)),
    ):
        if not error <= limit:
            yield f"{where} is off by {error:.1e} of its size ({tensor.type} allows {limit:.1e})"
            return
