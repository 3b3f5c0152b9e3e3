"""A list of ops: its layers, what its ops add up to, and two ways to derive another list."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from ggufsmith.container import Tensor
from ggufsmith.graph.ops import (
    Attention,
    Input,
    Op,
    Outputs,
    Recurrence,
    SharedAttention,
    Source,
    Value,
)


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]  # each after the ops that it reads
    results: tuple[Value, ...]  # what a step returns; of a whole language model, the logits
    # The residual stream in order: "embedding", then each layer's output, "blk.0" and so on.
    # A derived graph keeps those that it still makes, and so its layers.
    taps: Mapping[str, Value] = field(default_factory=dict)

    @property
    def attentions(self) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention)]

    @property
    def is_causal(self) -> bool:
        """Otherwise, a text must run whole in one step."""
        return all(op.causal for op in self.attentions)

    @property
    def recurrences(self) -> list[Recurrence]:
        return [op for op in self.ops if isinstance(op, Recurrence)]

    @property
    def sources(self) -> list[Source]:
        return [op for op in self.ops if isinstance(op, Source)]

    @property
    def layers(self) -> list["Layer"]:
        """One for each tap, and then the head."""
        ends = {op.out: end for end, op in enumerate(self.ops, 1)}
        last_read = {x: i for i, op in enumerate(self.ops) for x in op.operands().values()}
        layers, first = [], 0
        inputs: tuple[Value, ...] = ()
        for name, end in self.taps.items():
            own = self.ops[first : ends[end]]
            made = [*inputs, *(op.out for op in own if not isinstance(op, Source))]
            carried = [x for x in made if x is not end and last_read.get(x, 0) >= ends[end]]
            layers.append(Layer(name, self, own, inputs, (end, *carried)))
            inputs, first = (end, *carried), ends[end]
        return [*layers, Layer("head", self, self.ops[first:], inputs, self.results[:1])]

    def matrices(self) -> list[Tensor]:
        return [matrix for op in self.ops for matrix in op.matrices()]

    def work(self, seen: int) -> int:
        return sum(op.work(seen) for op in self.ops)

    def state_shapes(self, positions: int) -> list[tuple[int, ...]]:
        """The attentions', and then the recurrences'."""
        return [op.state_shape(positions) for op in self.attentions] + [
            op.shape for op in self.recurrences
        ]

    def state_bytes(self, positions: int, value_bytes: int = 2) -> int:
        """The size of one sequence's state; by default, with keys and values in F16."""
        cached = sum(math.prod(op.state_shape(positions)) for op in self.attentions)
        return value_bytes * cached + 4 * sum(math.prod(op.shape) for op in self.recurrences)

    def cut(self, results: Sequence[Value], *inputs: Value) -> "Graph":
        """Only the ops that lead to `results`, from the tokens and from `inputs`, which a batch's
        `hidden` holds side by side.

        A back end loads just the weights of its graph, so this runs one layer of a model that is
        larger than memory.
        """
        needed = set(results)
        starts = dict(zip(inputs, accumulate((x.width for x in inputs), initial=0), strict=False))
        kept: list[Op] = []
        for op in reversed(self.ops):
            if op.out in starts:
                is_wanted = op.out in needed or op.out is inputs[0]
                kept += [Input(op.out, starts[op.out])] if is_wanted else []
            elif op.out in needed:
                kept.append(op)
                needed.update(op.operands().values())
                needed.update([op.owner.out] if isinstance(op, SharedAttention) else [])
        taps = {name: x for name, x in self.taps.items() if x in needed and x not in starts}
        return Graph(tuple(reversed(kept)), tuple(results), taps)

    def selecting_outputs(self) -> "Graph":
        """The same graph, with results only for the rows that a batch asks for.

        Rows are dropped right after the last op that needs them all, so a prompt skips the last
        feed-forward as well as the head, and all the last layers that have no keys of their own.
        """
        shared = self._sharing_caches()
        border = 1 + max(i for i, op in enumerate(shared) if op.needs_all_rows)
        ops = shared[:border]
        made_early = {op.out for op in ops}
        selected: dict[Value, Value] = {}

        def select(value: Value) -> Value:
            if value in made_early and value not in selected:
                selected[value] = Value(value.width)
                ops.append(Outputs(selected[value], value))
            return selected.get(value, value)

        for op in shared[border:]:
            operands: dict[str, Any] = {name: select(x) for name, x in op.operands().items()}
            ops.append(replace(op, **operands))
        results = tuple(select(value) for value in self.results)
        return Graph(tuple(ops), results, self.taps)

    def _sharing_caches(self) -> list[Op]:
        """Of the attentions that differ only in their queries, just the first keeps a cache."""
        owners: dict[tuple[Any, ...], Attention] = {}

        def shared(op: Attention) -> Op:
            settings = tuple(x for name, x in vars(op).items() if name not in ("out", "q"))
            owner = owners.setdefault((op.q.width, *settings), op)
            return op if owner is op else SharedAttention(op.out, op.q, owner)

        return [shared(op) if isinstance(op, Attention) else op for op in self.ops]


@dataclass(frozen=True)
class Layer:
    """The ops from one tap to the next, which may be none."""

    name: str  # "embedding", "blk.N" or "head"
    whole: Graph
    ops: tuple[Op, ...]
    # The residual stream, and then whatever else of earlier layers this or a later one reads.
    inputs: tuple[Value, ...]  # none for the layer that starts from the tokens
    outputs: tuple[Value, ...]  # the next layer's inputs

    @property
    def start(self) -> Value | None:
        return self.inputs[0] if self.inputs else None

    @property
    def end(self) -> Value:
        return self.outputs[0]

    def graph(self, results: Sequence[Value] = ()) -> Graph:
        """The layer by itself. Its results are its outputs, unless others are named."""
        return self.whole.cut(results or self.outputs, *self.inputs)
