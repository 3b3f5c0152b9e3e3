"""Rounds a matrix so that its errors cancel where its curvature says that they matter."""

from functools import cached_property

import numpy as np

from ggufsmith.calibrate.curvature import Curvature
from ggufsmith.calibrate.feedback import encode_with_feedback
from ggufsmith.calibrate.products import Factor, each, multiply
from ggufsmith.container import Bytes, Floats, TensorType
from ggufsmith.container.types import CODEBOOK_TYPES, Q4_0
from ggufsmith.quant.codec import PANEL, ROWS_AT_ONCE, SPAN, decode, encode, floats
from ggufsmith.quantities import round_up

# A covariance is believed only so far, or the file would fit one text and no other. It gets this
# share of a typical diagonal entry added, for other kinds of text, and the second times its width
# over its tokens, for chance. The loss on unseen text is flat within a factor of two of these.
_DAMPING = (0.3, 3.0)
_MOST_DAMPING = 2.5  # more would hide which columns are large, so any more is a share of their own
_OWN_DAMPING = 0.05
# Rows in one band are rounded side by side, so only later bands make up for their errors.
_BANDS = 16
_ROWS_A_THREAD = 64  # of a band
_SAMPLED_ROWS = 64  # that stand for a matrix


class Rounder:
    """Making one uses up the curvature's H and G."""

    def __init__(self, curvature: Curvature) -> None:
        self._curvature, self._tensor = curvature, curvature.tensor
        self._columns = self._factor(curvature.columns.upper, curvature.usual, PANEL)
        self._costs = {span: self._columns.costs(span) for span in (1, SPAN)}

    def encode(self, type: TensorType) -> Bytes:
        tensor = self._tensor
        if self._rows is None:
            blocks = tensor.row_blocks(1 << 19, 16 * ROWS_AT_ONCE)
            done = each(lambda at: self._round(floats(tensor, *at), type)[0], blocks)
            return np.concatenate(done)
        stored = np.empty((tensor.rows, type.row_bytes(tensor.width)), np.uint8)
        # With G = U U', the loss is |U' E|^2, and each band aims at what cancels those before it.
        order, factor = self._rows
        errors = floats(tensor)[order]  # a band's weights, until it is rounded
        for band, inverse in zip(factor.panels, factor.inverses, strict=True):
            earlier = multiply(factor.upper[: band.start, band].T, errors[: band.start])
            aim = errors[band] + multiply(inverse.T, earlier)
            pieces = np.split(aim, range(_ROWS_A_THREAD, len(aim), _ROWS_A_THREAD))
            rounded = each(lambda piece: self._round(piece, type), pieces)
            stored[order[band]], values = map(np.concatenate, zip(*rounded, strict=True))
            errors[band] -= values
        return stored

    def encode_unfitted(self, type: TensorType) -> Bytes:
        """As an importance matrix would have it."""
        tensor, importance = self._tensor, self._curvature.importance
        blocks = tensor.row_blocks(1 << 19, ROWS_AT_ONCE)
        done = each(lambda at: encode(floats(tensor, *at), type, importance), blocks)
        return np.concatenate(done)

    def held_out_losses(self, type: TensorType) -> tuple[float, float]:
        """On the held-out tokens, in some unit: with feedback, and unfitted."""
        unfitted = decode(encode(self._sample, type, self._curvature.importance), type)
        return self._held_out(self._round(self._sample, type)[1]), self._held_out(unfitted)

    def losses(self, types: list[TensorType]) -> dict[TensorType, float]:
        """The KL divergence that each type would add, as far as feedback helps on held-out text."""
        sample, curvature = self._sample, self._curvature

        def noise(type: TensorType) -> float:
            """In proportion to the loss. Rounding without feedback measures it well enough."""
            rounded = decode(encode(sample, type, self._importance(type)), type)
            error, size = np.square([sample - rounded, sample], dtype=float).sum(1) @ self._costs[1]
            # Coarse rounding also shrinks a matrix, which counts as the noise of undoing that.
            return float(error / max(0.25, 1 - error / size)) if size else 0.0

        noises = dict(zip(types, each(noise, types), strict=True))
        if sample.shape[1] % Q4_0.block_weights or not self._held_out_mass or not noise(Q4_0):
            unit = float(curvature.usual.sum() / self._costs[1].sum())
        else:
            loss = self._held_out(self._round(sample, Q4_0)[1])
            # The held-out tokens are few, so they give H's shape and not its size.
            unit = loss * float(curvature.usual.sum()) / self._held_out_mass / noise(Q4_0)
        unit *= curvature.weight * self._left_by_later_bands / len(sample) / 2
        return {type: unit * own for type, own in noises.items()}

    def _held_out(self, rounded: Floats) -> float:
        errors, inputs = self._sample - rounded, self._curvature.held_out
        return sum(float(np.square(errors @ x.T, dtype=float).sum()) for x in inputs)

    @cached_property
    def _held_out_mass(self) -> float:
        return sum(float(np.vecdot(x, x).sum()) for x in self._curvature.held_out)

    @property
    def _left_by_later_bands(self) -> float:
        """The share of G's trace."""
        if self._rows is None:
            return 1
        upper, panels = self._rows[1].upper, self._rows[1].panels
        left = sum(np.square(upper[band, band], dtype=float).sum() for band in panels)
        return float(left / np.square(np.triu(upper), dtype=float).sum())

    @cached_property
    def _sample(self) -> Floats:
        """Rows, picked by their share of G."""
        rows = picked(self._curvature.row_squares, _SAMPLED_ROWS)
        return np.concatenate([floats(self._tensor, row, row + 1) for row in rows])

    @cached_property
    def _rows(self) -> tuple[np.ndarray, Factor] | None:
        """The costliest rows come first, so that all the others can make up for them."""
        if self._curvature.rows is None:
            return None
        upper, squares = np.triu(self._curvature.rows.upper), self._curvature.row_squares
        order = np.argsort(-squares, kind="stable")
        ordered = (upper + np.triu(upper, 1).T)[np.ix_(order, order)]
        step = round_up(-(-len(order) // _BANDS), ROWS_AT_ONCE)
        return order, self._factor(ordered, squares[order], step)

    def _importance(self, type: TensorType) -> Floats:
        return self._costs[SPAN if type in CODEBOOK_TYPES else 1]

    def _round(self, values: Floats, type: TensorType) -> tuple[Bytes, Floats]:
        return encode_with_feedback(values, type, self._columns, self._importance(type))

    def _factor(self, upper: Floats, usual: Floats, step: int) -> Factor:
        damping = _DAMPING[0] + _DAMPING[1] * len(upper) / max(1, self._curvature.visits)
        typical = min(damping, _MOST_DAMPING)
        # A few inputs can be thousands of times the rest, so the mean is not typical.
        level = max(float(np.median(usual)), 1e-4 * float(usual.mean()), 1e-24)
        own = _OWN_DAMPING + min(damping - typical, 30) / 3
        diagonal = np.diag_indices_from(upper)
        # The first term outweighs what summing in F32 has lost.
        upper[diagonal] += 1e-4 * upper[diagonal] + own * usual + typical * level
        return Factor(upper, step)


def picked(weights: np.ndarray, count: int) -> list[int]:
    """Indices, each about as often as its share of the weights; evenly if all are zero."""
    total = np.cumsum(weights.astype(float) + 1e-300)
    return np.searchsorted(total, (np.arange(count) + 0.5) / count * total[-1]).tolist()
