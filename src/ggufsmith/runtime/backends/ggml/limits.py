"""What ggml would abort the process for, beyond the checks that all native back ends share."""

import math
from dataclasses import replace
from typing import Any

from ggufsmith.container import Tensor
from ggufsmith.container.types import F8_E4M3, KERNEL_TYPES, NEWEST_TYPES
from ggufsmith.errors import Error
from ggufsmith.graph import Graph, ops
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Library
from ggufsmith.runtime.backends.ggml.search import VARIABLE
from ggufsmith.runtime.backends.widening import widened

# The types that ggml multiplies: every usable version does, but for the newest.
MATRIX_TYPES = {type.name for type in (*KERNEL_TYPES, *NEWEST_TYPES)}
CUDA_BUILDS = ("cuda", "rocm", "musa")  # the families that are compiled from its CUDA source
_MOST_EXPERTS = 1024  # that a GPU sorts
_UNTRIED_WITH_RECURRENCES = ((0, 13), (0, 14))  # between two forms of ggml_gated_delta_net
_GPU_DELTA_WIDTHS = (16, 32, 64, 128)
_GPU_TAPS = (3, 4)  # CUDA has a few more, but which ones depends on the version


def check_limits(graph: Graph) -> None:
    for op in graph.ops:
        if obstacle := _obstacle(op):
            raise Error(f"ggml cannot {obstacle}", "use another --backend, or another file")


def check_library(graph: Graph, ggml: Library) -> None:
    if graph.recurrences and (ggml.lacking or ggml.release in _UNTRIED_WITH_RECURRENCES):
        reason = f", which lacks ggml_{ggml.lacking[0]}" if ggml.lacking else ""
        raise Error(
            f"cannot run recurrent layers on ggml {ggml.version}{reason}",
            f"point {VARIABLE} at a build of 0.15 or later, or use another --backend",
            file=ggml.path,
        )


def in_known_types(graph: Graph, device: Device) -> Graph:
    """With each matrix widened whose type is newer than this ggml, or that it multiplies poorly."""
    ggml = device.ggml
    unknown = [type for type in NEWEST_TYPES if not ggml.knows(type)]
    name = f"ggml {ggml.version}"
    # For an FP8 matrix, CUDA rounds a prompt's activations to FP8 too, which errs by 2.6%.
    if device.family in CUDA_BUILDS:
        unknown.append(F8_E4M3)
        name += f" on {device.name}"
    wide = widened((m for m in graph.matrices() if m.type in unknown), name)

    def changed(op: ops.Op) -> ops.Op:
        own = wide.keys() & op.matrices()
        fields: dict[str, Any] = {name: wide[t] for name, t in op.tensors().items() if t in own}
        return replace(op, **fields) if fields else op

    return replace(graph, ops=tuple(map(changed, graph.ops)))


def lacks_flash_kernel(family: str, op: ops.Attention) -> bool:
    """CUDA claims capped attention at any head width, and traps at all but these. With wider heads
    it claims any shared KV head, and on some cards aborts unless fours of heads share one."""
    is_odd_cap = op.softcap is not None and op.head_width not in (128, 256)
    is_odd_group = op.head_width > 256 and op.heads // op.kv_heads % 4 > 0
    return family in CUDA_BUILDS and (is_odd_cap or is_odd_group)


def lacks_recurrent_kernel(op: ops.Recurrence) -> bool:
    """On a GPU. CUDA claims other sizes and aborts, and Metal claims any multiple of 32 columns."""
    if isinstance(op, ops.DeltaRule):
        return op.head_width not in _GPU_DELTA_WIDTHS
    return isinstance(op, ops.Convolve) and op.taps not in _GPU_TAPS


def lacks_product_kernel(family: str, matrix: Tensor) -> bool:
    """Metal claims the ternary types in versions of ggml that have no kernel for them."""
    return family == "metal" and matrix.type.name.startswith("TQ")


def _obstacle(op: ops.Op) -> str | None:
    for matrix in op.matrices():
        if matrix.type.name not in MATRIX_TYPES:
            return f"multiply {matrix.name}, which has the type {matrix.type}"
    match op:
        case ops.Experts() if op.count > _MOST_EXPERTS:
            return f"choose among {op.count} experts"
        case ops.Norm() if not op.epsilon >= 0:
            return f"normalise with an epsilon of {op.epsilon}"
        case ops.Rope() if op.head_width % 2 or not len(op.frequencies):
            return f"rotate {len(op.frequencies)} pairs in heads of width {op.head_width}"
        case ops.Softcap(cap=cap) | ops.Attention(softcap=cap):
            return None if cap is None or 0 < cap < math.inf else f"cap values at {cap}"
    return None
