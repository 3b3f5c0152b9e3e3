"""Evidence from the direction of a file's error, where an adapter shows which way its base lies.

With R the file less the source, and D the source less the base, rounding leaves R unrelated to D,
while in a file of the base R holds -D. This needs nothing of the way that the file was rounded.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from ggufsmith.container import Floats

_CERTAIN = 6  # standard errors
_HARMLESS_SHARE = 0.25  # merging in BF16 can lose this much of a small adapter


@dataclass
class Direction:
    """Least squares for R = slope * D, with each row weighted by the inverse of its noise."""

    # Sums over the rows of a, b, a * a, a * b and b * b, where a is R . D and b is D . D.
    _sums: np.ndarray = field(default_factory=lambda: np.zeros(5))

    def add(self, error: Floats, change: Floats, wanted: Floats) -> None:
        """[rows, width] of R, D and the source."""
        sizes = np.maximum(row_dots(wanted, wanted), 1e-30)
        # Rounding shrinks a row a little, which must not count for or against the adapter.
        change = change - wanted * (row_dots(change, wanted) / sizes).astype(np.float32)[:, None]
        noises = np.maximum(row_dots(error, error), 1e-12 * sizes) / wanted.shape[1]
        a, b = row_dots(error, change) / noises, row_dots(change, change) / noises
        self._sums += np.nansum([a, b, a * a, a * b, b * b], axis=1)

    @property
    def share(self) -> float:
        """How much of the adapter's change the file holds."""
        a, b, *_ = self._sums
        return float(1 + a / b) if b else 1.0

    @property
    def standard_error(self) -> float:
        """The larger of what the rows' scatter shows, and what white noise would give."""
        _, b, aa, ab, bb = self._sums
        slope = self.share - 1
        return math.sqrt(max(aa - 2 * slope * ab + slope**2 * bb, b)) / b if b else math.inf

    def allows(self, share: float) -> bool:
        return abs(self.share - share) <= max(_CERTAIN * self.standard_error, _HARMLESS_SHARE)


def row_dots(first: Floats, second: Floats) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second).astype(np.float64)
