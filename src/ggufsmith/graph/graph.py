"""A list of ops, and the two ways to derive one list from another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggufsmith.graph.ops import Attention, Embed, Input, Op, Outputs, Rope, Value


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]  # each after the ops that it reads
    results: tuple[Value, ...]  # what a step returns; for a whole model, the logits
    # The residual stream in order: "embedding", then each layer's output, "blk.0" and so on.
    taps: Mapping[str, Value] = field(default_factory=dict)

    @property
    def attentions(self) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention)]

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
        return Graph(tuple(reversed(kept)), tuple(results))

    def selecting_outputs(self) -> "Graph":
        """The same graph, with results only for the rows that a batch asks for.

        Rows are dropped right after the last op that needs them all, so a prompt skips the last
        feed-forward as well as the head.
        """
        whole = Input | Embed | Rope | Attention
        border = 1 + max(i for i, op in enumerate(self.ops) if isinstance(op, whole))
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
        return Graph(tuple(ops), results)
