"""Evidence from the order of neighbouring weights.

Weights that share a scale are rounded to one grid, so a larger one never becomes the smaller.
That holds whatever scale the encoder chose, with an imatrix, and through any chain of such
roundings, as from F32 to F16 to Q4_K. A relative's weights lie a little apart from the source's,
and where two of them are close, the file has them the other way round.
"""

from dataclasses import dataclass, field

import numpy as np

from ggufsmith.container import Floats, TensorType
from ggufsmith.container.types import GRID_TYPES

GROUP = 16  # neighbours that share a scale in every type below
# Beside our own, the types that round each weight by itself. Codebooks of vectors do not.
_OTHER_GRIDS = ("F8_E4M3", "NVFP4", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0")
# Gaps are shares of a row's RMS. Below this one, two merges of an adapter may differ in order.
LEAST_GAP = 1e-4
_CLOSE_GAP = 0.02
# A change that is expected to reverse this many pairs escapes once in 20,000 times.
_WITNESSES = 10


def keeps_order(type: TensorType) -> bool:
    return type in GRID_TYPES or type.name in _OTHER_GRIDS


@dataclass
class Order:
    """Of the pairs within a group that the file has rounded to different values."""

    reversed: int = 0
    reversed_gaps: float = 0  # their sum
    split_ties: int = 0  # equal in the source
    closest: Floats = field(default_factory=lambda: np.full(_WITNESSES, np.inf, np.float32))

    def add(self, found: Floats, wanted: Floats, slack: Floats) -> None:
        """[rows, width] of the file and of the source; `slack`, [rows, 1], is as `wanted` is."""
        width = wanted.shape[1] // GROUP * GROUP
        size = np.maximum(np.sqrt(np.mean(np.square(wanted), 1, keepdims=True)), 1e-30)
        least = np.repeat((LEAST_GAP + slack / size).ravel(), width // GROUP)
        file, source = (x[:, :width].reshape(-1, GROUP).T.copy() for x in (found, wanted / size))
        for apart in range(1, GROUP):
            signs = np.sign(file[apart:] - file[:-apart])
            gaps = (source[apart:] - source[:-apart]) * signs  # negative if reversed
            places = np.flatnonzero((gaps < _CLOSE_GAP) & (signs != 0))
            gaps = gaps.ravel()[places]
            wrong = gaps[gaps < -least[places % len(least)]]
            self.reversed += len(wrong)
            self.reversed_gaps -= float(wrong.sum())
            self.split_ties += int(np.count_nonzero(gaps == 0))
            self._keep_closest(gaps[gaps > 0])

    def include(self, other: "Order") -> None:
        self.reversed += other.reversed
        self.reversed_gaps += other.reversed_gaps
        self.split_ties += other.split_ties
        self._keep_closest(other.closest)

    @property
    def broken(self) -> bool:
        """A file of a finer copy of a 16-bit source splits its ties, and if the two were merged
        separately, it reverses a very few pairs."""
        return self.reversed > self.split_ties / 100

    @property
    def change(self) -> float:
        """The relative change of the weights that reverses pairs with gaps like these."""
        return self.reversed_gaps / self.reversed / 0.75

    @property
    def resolution(self) -> float:
        """The least relative change that would have shown. A normally distributed change reverses
        about as many pairs as lie closer than its size."""
        return max(float(self.closest.max()), 2 * LEAST_GAP)

    def _keep_closest(self, gaps: Floats) -> None:
        self.closest = np.partition(np.r_[self.closest, gaps], _WITNESSES - 1)[:_WITNESSES]
