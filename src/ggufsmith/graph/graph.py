"""A list of ops: its layers, what its ops add up to, and two ways to derive another list."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggufsmith.container import Tensor
from ggufsmith.graph.ops import Attention, Input, Op, Outputs, Source, Value


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]  # each after the ops that it reads
    results: tuple[Value, ...]  # what a step returns; for a whole model, the logits
    # The residual stream in order: "embedding", then each layer's output, "blk.0" and so on.
    # A derived graph keeps those that it still makes, and so its layers.
    taps: Mapping[str, Value] = field(default_factory=dict)

    @property
    def attentions(self) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention)]

    @property
    def sources(self) -> list[Source]:
        return [op for op in self.ops if isinstance(op, Source)]

    @property
    def layers(self) -> list["Layer"]:
        """One for each tap, and then the head."""
        ends = {op.out: end for end, op in enumerate(self.ops, 1)}
        layers, start, first = [], None, 0
        for name, end in self.taps.items():
            layers.append(Layer(name, self, self.ops[first : ends[end]], start, end))
            start, first = end, ends[end]
        return [*layers, Layer("head", self, self.ops[first:], start, self.results[0])]

    def matrices(self) -> list[Tensor]:
        return [matrix for op in self.ops for matrix in op.matrices()]

    def work(self, seen: int) -> int:
        return sum(op.work(seen) for op in self.ops)

    def state_shapes(self, positions: int) -> list[tuple[int, ...]]:
        return [shape for op in self.ops if (shape := op.state_shape(positions))]

    def state_bytes(self, positions: int, value_bytes: int = 2) -> int:
        """The size of one sequence's cache; by default, in F16."""
        return value_bytes * sum(map(math.prod, self.state_shapes(positions)))

    def cut(self, results: Sequence[Value], start: Value | None = None) -> "Graph":
        """Only the ops that lead to `results`, from the tokens or from a given `start`.

        A back end loads just the weights of its graph, so this runs one layer of a model that is
        larger than memory.
        """
        needed = set(results)
        kept: list[Op] = []
        for op in reversed(self.ops):
            if op.out is start:
                kept.append(Input(op.out))
            elif op.out in needed:
                kept.append(op)
                needed.update(op.operands().values())
        taps = {name: x for name, x in self.taps.items() if x in needed and x is not start}
        return Graph(tuple(reversed(kept)), tuple(results), taps)

    def selecting_outputs(self) -> "Graph":
        """The same graph, with results only for the rows that a batch asks for.

        Rows are dropped right after the last op that needs them all, so a prompt skips the last
        feed-forward as well as the head.
        """
        border = 1 + max(i for i, op in enumerate(self.ops) if op.needs_all_rows)
        ops = list(self.ops[:border])
        made_early = {op.out for op in ops}
        selected: dict[Value, Value] = {}

        def select(value: Value) -> Value:
            if value in made_early and value not in selected:
                selected[value] = Value(value.width)
                ops.append(Outputs(selected[value], value))
            return selected.get(value, value)

        for op in self.ops[border:]:
            operands: dict[str, Any] = {name: select(x) for name, x in op.operands().items()}
            ops.append(replace(op, **operands))
        results = tuple(select(value) for value in self.results)
        return Graph(tuple(ops), results, self.taps)


@dataclass(frozen=True)
class Layer:
    """The ops from one tap to the next, which may be none."""

    name: str  # "embedding", "blk.N" or "head"
    whole: Graph
    ops: tuple[Op, ...]
    start: Value | None  # None for the layer that starts from the tokens
    end: Value

    def graph(self, results: Sequence[Value] = ()) -> Graph:
        """The layer by itself. Its result is its end, unless others are named."""
        return self.whole.cut(results or [self.end], self.start)
