"""What ggml would abort the process for, beyond the checks that all native back ends share."""

import math

from ggufsmith.container import NATIVE_TYPES, Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import Graph, ops

# The types that every usable version of ggml multiplies.
_MATRIX_TYPES = {
    *(type.name for type in NATIVE_TYPES),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("TQ1_0", "TQ2_0", "MXFP4"),
}


def check_limits(graph: Graph) -> None:
    for op in graph.ops:
        if obstacle := _obstacle(op):
            raise Error(f"ggml cannot {obstacle}", "use another --backend, or another file")


def lacks_flash_kernel(family: str, op: ops.Attention) -> bool:
    """CUDA claims capped attention at any head width, and traps at all but these."""
    return family == "cuda" and op.softcap is not None and op.head_width not in (128, 256)


def lacks_product_kernel(family: str, matrix: Tensor) -> bool:
    """Metal claims the ternary types in versions of ggml that have no kernel for them."""
    return family == "metal" and matrix.type.name.startswith("TQ")


def _obstacle(op: ops.Op) -> str | None:
    for matrix, _ in op.matrices():
        if matrix.type.name not in _MATRIX_TYPES:
            return f"multiply {matrix.name}, which has the type {matrix.type}"
    match op:
        case ops.Norm() if not op.epsilon >= 0:
            return f"normalise with an epsilon of {op.epsilon}"
        case ops.Rope() if op.head_width % 2 or not len(op.frequencies):
            return f"rotate {len(op.frequencies)} pairs in heads of width {op.head_width}"
        case ops.Softcap(cap=cap) | ops.Attention(softcap=cap):
            return None if cap is None or 0 < cap < math.inf else f"cap values at {cap}"
    return None
