"""Weights that run with an adapter beside them, so that neither is rounded to hold the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ggufsmith.arch.transforms import joined
from ggufsmith.container import Tensor, Weights, scalar
from ggufsmith.errors import Error
from ggufsmith.graph import LowRank
from ggufsmith.quant.codec import floats

ADAPTER = "adapter"  # an adapter file's general.type


@dataclass(frozen=True)
class Adapted(Weights):
    products: Mapping[str, LowRank]  # by the name of the tensor that each is added to, as it runs


def products_of(weights: Weights) -> Mapping[str, LowRank]:
    return weights.products if isinstance(weights, Adapted) else {}


def refuse_adapter(weights: Weights) -> None:
    if scalar(weights, "general.type", str) == ADAPTER:
        way_out = "name its base as the model, and this file with --lora"
        raise Error("is an adapter, and no whole model", way_out, file=weights.source)


def in_one_rank(parts: Sequence[LowRank | int]) -> tuple[Tensor, list[Tensor]]:
    """For matrices of one input: a `down` for all, and each one's `up`, with zeros for the others'
    ranks. A number stands for a matrix of so many rows that gains nothing."""
    downs = [part.down for part in parts if isinstance(part, LowRank)]
    ranks = [part.rank if isinstance(part, LowRank) else 0 for part in parts]
    *firsts, rank = accumulate(ranks, initial=0)
    ups = [
        padded(part.up, first, rank) if isinstance(part, LowRank) else zeros(part, rank)
        for part, first in zip(parts, firsts, strict=True)
    ]
    return joined(downs), ups


def padded(matrix: Tensor, first: int, width: int) -> Tensor:
    """Its columns from `first` on, among zeros."""
    around = (0, 0), (first, width - first - matrix.width)
    return Tensor.computed(
        matrix.name, (matrix.rows, width), lambda *rows: np.pad(floats(matrix, *rows), around)
    )


def zeros(rows: int, width: int) -> Tensor:
    return Tensor.computed("", (rows, width), lambda start, stop: np.zeros((stop - start, width)))
