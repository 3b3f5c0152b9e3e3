"""Importance matrices: the mean square of each input of each matrix.

They come from a file in one of llama.cpp's two formats, and the head's may be estimated.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith import arch
from ggufsmith.container import F32, Floats, Tensor, Weights, read_gguf, write_gguf
from ggufsmith.container.source import Cursor, SourceFile
from ggufsmith.container.values import MAGIC
from ggufsmith.errors import Error, listed, warn
from ggufsmith.files import StrPath, name_as_text
from ggufsmith.quant.codec import floats
from ggufsmith.quant.mixes import head_name, quantizable

# By tensor name, [width]; for a stack of experts, [experts * width].
Importance = dict[str, Floats]

_SUMS, _COUNTS = ".in_sum2", ".counts"
_MAKE_ONE = "make one with `ggufsmith calibrate`"


def read_imatrix(path: StrPath) -> Importance:
    file = SourceFile(Path(path))
    is_gguf = file.head.startswith(MAGIC)
    with np.errstate(invalid="ignore"):  # a NaN is refused below
        importance = _read_gguf_format(path) if is_gguf else _read_legacy_format(file)
    for name, values in importance.items():
        if not ((values >= 0) & (values < np.inf)).all():
            raise _damaged(path, f"{name} has a negative, infinite or NaN value")
    return importance


def write_imatrix(
    path: StrPath,
    sums: Mapping[str, NDArray[Any]],
    tokens: Mapping[str, NDArray[Any]],
    chunk_count: int,
    chunk_size: int,
    dataset: str,
    force: bool = True,
) -> None:
    """`sums` holds each matrix's squared inputs, [width], summed over its count of `tokens`, [1].
    A stack's are [experts, width] and [experts, 1]."""
    tensors = []
    for name in sorted(sums):
        tensors.append(Tensor.of(name + _SUMS, sums[name]))
        tensors.append(Tensor.of(name + _COUNTS, tokens[name]))
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [name_as_text(dataset)],
        "imatrix.chunk_count": chunk_count,
        "imatrix.chunk_size": chunk_size,
    }
    write_gguf(Path(path), Weights(str(path), metadata, {t.name: t for t in tensors}), force)


def check_importance(
    importance: Importance, weights: Weights, source: str, *, complete: bool = False
) -> None:
    """Raise if `importance`, from `source`, is another model's; warn of gaps, or with `complete`
    raise. Embeddings and the head need no entry: llama-imatrix leaves them out."""
    for name, values in importance.items():
        tensor = weights.tensors.get(name)
        if tensor and values.size != (size := tensor.width * math.prod(tensor.shape[:-2])):
            cause = f"{name} has {values.size} inputs here, but {size} in {weights.source}"
            way_out = f"this is another model's importance matrix, so {_MAKE_ONE}"
            raise Error(cause, way_out, file=source)
    if not importance.keys() & weights.tensors.keys():
        raise Error(f"it names no tensor of {weights.source}", _MAKE_ONE, file=source)
    if strangers := [name for name in importance if name not in weights.tensors]:
        warn(f"{source}: {weights.source} has no {listed(strangers)}; is it another model's?")
    gaps = [
        name
        for name in _read_tensors(weights)
        if name.startswith("blk.") and quantizable(weights.tensors[name])
        if name not in importance or not importance[name].any()
    ]
    if gaps and complete:
        cause = f"it has nothing for {listed(gaps)}, which this type needs"
        raise Error(cause, f"choose Q2_K or larger, or {_MAKE_ONE}", file=source)
    if gaps:
        warn(
            f"{source}: it has nothing for {listed(gaps)}, whose columns will all count the same; "
            "--tensor-type can give them more bits"
        )
    if partial := [
        n for n, values in importance.items() if values.any() and _has_dead_block(values)
    ]:
        warn(
            f"{source}: its text never reached whole blocks of the inputs of {listed(partial)}, "
            "which are then rounded without its help; a longer text may reach them"
        )


def _read_tensors(weights: Weights) -> list[str]:
    """No text reaches those that running the model passes over."""
    with suppress(Error):  # any architecture can be quantized
        architecture = arch.from_weights(weights)
        return [name for name in weights.tensors if not architecture.passes_over(name)]
    return list(weights.tensors)


def _has_dead_block(values: Floats) -> bool:
    return not np.logical_or.reduceat(values.ravel() != 0, np.arange(0, values.size, 32)).all()


def head_importance(weights: Weights) -> Importance:
    """An estimate for the output head that needs no text, from the norm that feeds it.

    The norm's inputs have a mean square of one, so its own weight and bias tell which of its
    outputs are large. In GPT-2 a few are hundreds of times the rest.
    """
    head = weights.tensors.get(head_name(weights))
    parts = [weights.tensors.get(f"output_norm.{part}") for part in ("weight", "bias")]
    if not (head and parts[0]) or any(p and p.shape != head.shape[1:] for p in parts):
        return {}
    with np.errstate(over="ignore"):
        squares = np.sum([np.square(floats(part)[0]) for part in parts if part], axis=0)
        # A small weight may be there to tame a large input, so it lowers nothing.
        squares = np.maximum(squares, np.median(squares))
    return {head.name: squares} if np.isfinite(squares).all() else {}


def _read_gguf_format(path: StrPath) -> Importance:
    tensors = read_gguf(path).tensors
    importance: Importance = {}
    for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
        pair = tensors[name + _SUMS], tensors.get(name + _COUNTS)
        if pair[1] is None or not pair[0].type == pair[1].type == F32:
            raise _damaged(path, f"{name} has no F32 sums and counts")
        sums, counts = floats(pair[0]), floats(pair[1]).reshape(-1, 1)  # a count for each expert
        if sums.size % counts.size or not np.isfinite(counts).all():
            raise _damaged(path, f"the counts of {name} do not fit its sums")
        # An expert that no token reached has all zeros, which the encoders take as all equal.
        means = sums.reshape(len(counts), -1) / np.maximum(counts, 1)
        importance[name] = means.astype(np.float32).ravel()
    if not importance:
        raise Error("this GGUF file is no importance matrix", _MAKE_ONE, file=path)
    return importance


def _read_legacy_format(file: SourceFile) -> Importance:
    """A count of entries; for each a name, a count of calls, and values summed over the calls."""
    short = Error("not an importance matrix, or one cut short", _MAKE_ONE, file=file.path)
    cursor = Cursor(file, lambda cause: short, 0)
    importance: Importance = {}
    for _ in range(*cursor.unpack("<i")):
        name = cursor.take(cursor.unpack("<i")[0], 255, least=1).decode(errors="replace")
        calls, count = cursor.unpack("<2i")
        sums = np.frombuffer(cursor.take(4 * count, file.size, least=1), np.float32)
        importance[name] = sums / np.float32(max(calls, 1))
    if not importance:
        raise Error("not an importance matrix, or an empty one", _MAKE_ONE, file=file.path)
    return importance


def _damaged(path: StrPath, cause: str) -> Error:
    return Error(f"damaged importance matrix: {cause}", _MAKE_ONE, file=path)
