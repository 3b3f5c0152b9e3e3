"""Rounds a matrix so that its errors cancel where its curvature says that they matter."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from ggufsmith.calibrate.curvature import Curvature
from ggufsmith.calibrate.feedback import encode_with_feedback
from ggufsmith.calibrate.products import each, multiply, upper_factors
from ggufsmith.container import Bytes, Floats, TensorType
from ggufsmith.quant.codec import ROWS_AT_ONCE, decode, encode, floats

# A covariance from a short text is believed only so far: these shares of its own diagonal, and of
# a typical diagonal entry, are added to it. With less, the file fits that text and no other.
COLUMN_DAMPING = (0.1, 0.02)
ROW_DAMPING = (0.3, 0.05)
# Rows in one band are rounded side by side, so only later bands make up for their errors.
_BANDS = 32
_SAMPLED_ROWS = 64  # that stand for a matrix when its types are compared
_SAMPLED_EXPERTS = 4  # likewise, for a stack


class Rounder:
    def __init__(self, curvature: Curvature) -> None:
        self._curvature, self._tensor = curvature, curvature.tensor

    def encode(self, type: TensorType) -> Bytes:
        tensor = self._tensor
        if self._curvature.rows is None:
            factors, blocks = self._column_factors, tensor.row_blocks(1 << 19, 8 * ROWS_AT_ONCE)
            return np.concatenate(
                each(lambda at: _round(floats(tensor, *at), type, *factors), blocks)
            )
        stored = np.empty((tensor.rows, type.row_bytes(tensor.width)), np.uint8)
        # With G = U U', the loss is |U' E|^2, and each band aims at what cancels those before it.
        order, factor, inverse = self._row_factors
        errors = floats(tensor)[order]  # a band's weights, until it is rounded
        for band in self._bands:
            earlier = multiply(factor[: band.start, band].T, errors[: band.start])
            aim = errors[band] + inverse[band, band].T @ earlier
            stored[order[band]] = rounded = _round(aim, type, *self._column_factors)
            errors[band] -= decode(rounded, type)
        return stored

    def losses(self, types: list[TensorType]) -> dict[TensorType, float]:
        """The KL divergence that each type would add, judged by rows picked by their weight."""
        costs = self._row_costs()
        rows = _picked(costs, _SAMPLED_ROWS)
        sample = np.concatenate([floats(self._tensor, row, row + 1) for row in rows])
        factors = self._column_factors

        def loss(type: TensorType) -> float:
            rounded = _round(sample, type, *factors) if type.quantized else encode(sample, type)
            weighted = (sample - decode(rounded, type)) @ factors[0]
            return float(np.square(weighted, dtype=np.float64).sum(-1).mean() * costs.sum() / 2)

        return dict(zip(types, each(loss, types), strict=True))

    def _row_costs(self) -> np.ndarray:
        """Each row's share of G's trace, less what later bands make up for."""
        costs = self._curvature.row_squares.astype(np.float64)
        if not costs.any():
            return np.full(len(costs), 1 / len(costs))
        if self._curvature.rows is None:
            return costs / costs.sum()
        order, factor, _ = self._row_factors
        for band in self._bands:
            costs[order[band]] = np.square(factor[band, band], dtype=np.float64).sum(-1)
        return costs / np.square(factor, dtype=np.float64).sum()

    @cached_property
    def _column_factors(self) -> tuple[Floats, Floats]:
        return _damped_factors(self._curvature.columns, *COLUMN_DAMPING)

    @cached_property
    def _row_factors(self) -> tuple[np.ndarray, Floats, Floats]:
        """The costliest rows come first, so that all the others can make up for them."""
        assert self._curvature.rows is not None
        order = np.argsort(-self._curvature.row_squares, kind="stable")
        return order, *_damped_factors(self._curvature.rows[np.ix_(order, order)], *ROW_DAMPING)

    @property
    def _bands(self) -> list[slice]:
        rows = self._tensor.rows
        step = -(-rows // (_BANDS * ROWS_AT_ONCE)) * ROWS_AT_ONCE
        return [slice(*ends) for ends in pairwise([*range(0, rows, step), rows])]


def encoded(
    curvatures: list[Curvature], types: list[TensorType]
) -> Iterator[tuple[TensorType, Bytes]]:
    """A matrix, or a stack's experts one after another, in each type."""

    def in_each_type(curvature: Curvature) -> Iterator[Bytes]:
        return map(Rounder(curvature).encode, types)

    if len(curvatures) == 1:
        return zip(types, in_each_type(curvatures[0]), strict=True)
    experts = each(lambda curvature: list(in_each_type(curvature)), curvatures)
    return zip(types, map(np.concatenate, zip(*experts, strict=True)), strict=True)


def summed_losses(curvatures: list[Curvature], types: list[TensorType]) -> dict[TensorType, float]:
    """A stack's are judged by experts that are picked by their weight."""
    weights = np.array([np.trace(curvature.columns) for curvature in curvatures], float) + 1e-300
    total = dict.fromkeys(types, 0.0)
    for index, times in Counter(_picked(weights, _SAMPLED_EXPERTS)).items():
        stands_for = times / _SAMPLED_EXPERTS * weights.sum() / weights[index]
        for type, loss in Rounder(curvatures[index]).losses(types).items():
            total[type] += stands_for * loss
    return total


def _picked(weights: np.ndarray, count: int) -> list[int]:
    """Indices, each about as often as its share of the weights."""
    marks = (np.arange(count) + 0.5) / count * weights.sum()
    return [int(index) for index in np.searchsorted(np.cumsum(weights), marks)]


def _round(values: Floats, type: TensorType, factor: Floats, inverse: Floats) -> Bytes:
    importance = np.square(np.diag(factor))  # what an error costs once later columns have helped
    return encode_with_feedback(values, type, inverse, importance)


def _damped_factors(covariance: Floats, own: float, typical: float) -> tuple[Floats, Floats]:
    """The upper triangle U with U U' = the damped covariance, and its inverse."""
    diagonal = np.diag(covariance)
    # A few inputs can be thousands of times the rest, so the mean is not typical.
    level = max(float(np.median(diagonal)), 1e-4 * float(diagonal.mean()), 1e-24)
    damped = covariance.copy()
    damped[np.diag_indices_from(damped)] += own * diagonal + typical * level
    return upper_factors(damped)
