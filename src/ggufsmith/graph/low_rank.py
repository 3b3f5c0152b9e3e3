"""What an adapter adds to one matrix."""

from typing import NamedTuple

from ggufsmith.container import Tensor


class LowRank(NamedTuple):
    """The matrix gains up @ down, in F32, with any scale in `up`. A stack has two stacks."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]; of a table, a row for each of its own

    @property
    def rank(self) -> int:
        return self.up.width

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the product."""
        return *self.up.shape[:-1], self.down.width

    def row_range(self, first: int, count: int) -> "LowRank":
        return LowRank(self.down, self.up.row_range(first, count))
