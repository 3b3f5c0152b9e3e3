"""Proves that graphs and batches are sound, since native kernels take them on trust."""

from collections.abc import Callable

from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.runtime.backends.base import Batch, CacheContents

MOST_COLUMNS = 1 << 24  # far below what the kernels' 32-bit counts hold
MOST_POSITIONS = 1 << 24  # float32 tells no more apart


def check_shapes(graph: Graph) -> frozenset[ops.Value]:
    """Returns the values that have only the rows of a batch's outputs."""
    selected: dict[ops.Value, bool] = {}
    for op in graph.ops:
        kinds = {selected.get(x) for x in op.operands().values()}
        needs_all_rows = isinstance(op, ops.Rope | ops.Attention | ops.Outputs)
        rows_agree = kinds <= {False} or (kinds == {True} and not needs_all_rows)
        if not (rows_agree and 0 < op.out.width <= MOST_COLUMNS and _columns_agree(op)):
            what = op.tensors()[0].name if op.tensors() else f"a {type(op).__name__} op"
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


def check_contents(contents: CacheContents, graph: Graph) -> None:
    shapes = [kv.shape for kv in contents]
    length = shapes[0][1] if shapes and len(shapes[0]) == 3 else 0
    if shapes != [(2, length, op.k.width) for op in graph.attentions]:
        raise Error("the saved KV cache is of another model", "feed the tokens again")


def _columns_agree(op: ops.Op) -> bool:
    width = op.out.width
    same = all(x.width == width for x in op.operands().values())
    match op:
        case ops.Embed():
            return op.table.width == width
        case ops.Linear():
            whole_blocks = op.x.width % op.weight.type.block_weights == 0
            fits = (op.weight.rows, op.weight.width) == (width, op.x.width)
            return fits and whole_blocks and _is_vector(op.bias, width)
        case ops.Columns():
            return 0 <= op.start <= op.x.width - width
        case ops.Norm():
            vectors = _is_vector(op.weight, op.group) and _is_vector(op.bias, op.group)
            return same and _divides(op.group, width) and vectors
        case ops.Rope():
            pairs_fit = op.frequencies.ndim == 1 and 2 * len(op.frequencies) <= op.head_width
            return same and _divides(op.head_width, width) and pairs_fit
        case ops.Attention():
            return (
                _divides(op.heads, width)
                and _divides(op.kv_heads, op.heads)
                and op.q.width == width
                and op.k.width == op.v.width == op.kv_heads * op.head_width
                and (op.window or 0) >= 0
            )
    return same


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _is_vector(tensor: Tensor | None, width: int) -> bool:
    return tensor is None or (tensor.rows, tensor.width) == (1, width)
