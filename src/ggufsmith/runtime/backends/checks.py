"""Proves that graphs and batches are sound, since native kernels take them on trust."""

from collections.abc import Callable

from ggufsmith.errors import Error
from ggufsmith.graph import Graph, ops
from ggufsmith.runtime.backends.base import Batch

MOST_COLUMNS = 1 << 24  # far below what the kernels' 32-bit counts hold
MOST_POSITIONS = 1 << 24  # float32 tells no more apart


def check_shapes(graph: Graph) -> frozenset[ops.Value]:
    """Returns the values that have only the rows of a batch's outputs."""
    if len({op.causal for op in graph.attentions}) > 1:
        raise Error("only some of the model's attention is causal", "the model is damaged")
    selected: dict[ops.Value, bool] = {}
    for op in graph.ops:
        kinds = {selected.get(x) for x in op.operands().values()}
        rows_agree = kinds <= {False} or (kinds == {True} and not op.needs_all_rows)
        rows_agree &= not isinstance(op, ops.SharedAttention) or op.owner.out in selected
        if not (rows_agree and 0 < op.out.width <= MOST_COLUMNS and op.fits()):
            what = next((t.name for t in op.tensors().values()), f"a {type(op).__name__} op")
            raise Error(f"the shapes around {what} do not fit together", "the model is damaged")
        selected[op.out] = isinstance(op, ops.Outputs) or kinds == {True}
    return frozenset(value for value in selected if selected[value])


def check_batch(batch: Batch, length_of: Callable[[int], int] | None) -> None:
    """`length_of` a sequence is what its cache holds; a graph without attention has none."""
    tokens, runs, outputs = len(batch.tokens), batch.runs, batch.outputs
    if not runs or sum(run.count for run in runs) != tokens or tokens > MOST_POSITIONS:
        raise Error(f"the runs of a batch do not add up to its {tokens} tokens")
    if len({run.sequence for run in runs}) < len(runs):
        raise Error("a batch has two runs of one sequence")
    for sequence, start, count in runs:
        held = length_of(sequence) if length_of else start
        if not (0 <= start <= held and 0 < count <= MOST_POSITIONS - start):
            raise Error(f"cannot run {count} tokens from position {start} of a sequence of {held}")
    if outputs.ndim != 1 or not all(0 <= row < tokens for row in outputs.tolist()):
        raise Error(f"a batch of {tokens} tokens asks for a row that it does not have")
    if len(outputs) > tokens:
        raise Error(f"a batch of {tokens} tokens asks for {len(outputs)} rows")
