"""Matrices of one input, which one converter stores as one tensor and another as several."""

from collections.abc import Mapping

import numpy as np

from ggufsmith import arch
from ggufsmith.container import Bytes, Floats, Tensor, Weights


def multiplied_as(tensor: Tensor) -> list[str]:
    """The names that it has in a graph, which cuts a fused stack apart and no other tensor."""
    return (_parts(tensor.name) if len(tensor.shape) == 3 else []) or [tensor.name]


def rejoined(tensor: Tensor, parts: list[Bytes]) -> Bytes:
    """Its stored rows, from those of what it is `multiplied_as`."""
    if len(parts) == 1:
        return parts[0]
    by_expert = [part.reshape(tensor.shape[0], -1) for part in parts]
    return np.hstack(by_expert).reshape(tensor.rows, -1)


def named_as_in(weights: Weights, importance: Mapping[str, Floats]) -> dict[str, Floats]:
    """With the entries of the other form under the names of this model's."""
    renamed, held = dict(importance), weights.tensors
    for whole in [*held, *importance]:
        parts = _parts(whole)
        if whole in held and whole not in renamed:
            for part in (part for part in parts if part in renamed and part not in held):
                renamed[whole] = renamed.pop(part)
        elif whole not in held and parts and all(part in held for part in parts):
            renamed = dict.fromkeys(parts, renamed.pop(whole)) | renamed
    return renamed


def _parts(name: str) -> list[str]:
    layer, _, kind = name.removesuffix(".weight").rpartition(".")
    return [f"{layer}.{part}.weight" for part in arch.FUSED.get(kind, ())]
