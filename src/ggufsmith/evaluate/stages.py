"""Runs a model a layer at a time, so that memory follows the widest layer and not the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggufsmith.graph.graph import Graph
from ggufsmith.graph.ops import Op, Value
from ggufsmith.runtime.backends.base import Batch, Indices, Run

_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Stage:
    """The embedding, one layer, or the head: the ops from one tap to the next."""

    whole: Graph
    start: Value | None  # None for the stage that starts from the tokens
    end: Value

    @property
    def ops(self) -> Sequence[Op]:
        return self.returning([self.end]).ops

    @property
    def is_head(self) -> bool:
        return self.end in self.whole.results

    def returning(self, results: Sequence[Value]) -> Graph:
        return self.whole.cut(results, self.start)


def stages(graph: Graph) -> list[Stage]:
    ends = [*graph.taps.values(), *graph.results]
    return [Stage(graph, start, end) for start, end in zip([None, *ends], ends, strict=False)]


def batches(chunks: Indices) -> Iterator[Batch]:
    """A few chunks at a time, each a sequence of its own."""
    step = max(1, _BATCH_TOKENS // chunks.shape[1])
    for first in range(0, len(chunks), step):
        some = chunks[first : first + step]
        runs = [Run(sequence, 0, chunks.shape[1]) for sequence in range(len(some))]
        yield Batch(some.ravel(), runs, np.arange(some.size, dtype=np.int32))
