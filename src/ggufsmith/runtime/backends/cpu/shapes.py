"""Proves that a graph's shapes agree, since the kernels take them on trust."""

from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph

MOST_COLUMNS = 1 << 24  # far below what the kernels' 32-bit counts hold


def check_shapes(graph: Graph) -> None:
    selected: dict[ops.Value, bool] = {}  # whether it has only the rows of a batch's outputs
    for op in graph.ops:
        kinds = {selected.get(x) for x in op.operands().values()}
        needs_all_rows = isinstance(op, ops.Rope | ops.Attention | ops.Outputs)
        rows_agree = kinds <= {False} or (kinds == {True} and not needs_all_rows)
        if not (rows_agree and 0 < op.out.width <= MOST_COLUMNS and _columns_agree(op)):
            tensors = [each.name for each in vars(op).values() if isinstance(each, Tensor)]
            what = tensors[0] if tensors else f"a {type(op).__name__} op"
            raise Error(f"the shapes around {what} do not fit together; the model is damaged")
        selected[op.out] = isinstance(op, ops.Outputs) or kinds == {True}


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
