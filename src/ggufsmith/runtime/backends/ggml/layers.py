"""The layers that --gpu-layers counts, and how many of them a GPU has room for."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

from ggufsmith.container import BF16, F16, Tensor
from ggufsmith.container.types import Q8_0
from ggufsmith.graph import Graph, ops
from ggufsmith.runtime.backends.ggml.limits import CUDA_BUILDS

PIECE_TOKENS = 512  # a larger batch runs in pieces, which bounds scratch memory
# Where a GPU has room. Its kernels are faster on more rows, and each piece takes a new graph.
LONG_PIECE_TOKENS = 2048
_DRIVER_BYTES = 512 << 20  # kernels, and the pools that ggml's GPU code keeps for itself


def weights_of(op: ops.Op) -> dict[str, Tensor]:
    """What ggml must hold for this op. Embeddings are looked up outside it."""
    return {} if isinstance(op, ops.Source) else op.tensors()


def stays_on_cpu(op: ops.Op, cpu_experts: bool) -> bool:
    return cpu_experts and isinstance(op, ops.Experts)


def split_layers(graph: Graph) -> list[Graph]:
    """The embedding belongs to the first block, and the head to the last."""
    blocks = [layer for layer in graph.layers if layer.name.startswith("blk.") and layer.ops]
    starts = [graph.ops.index(block.ops[0]) for block in blocks[1:]]
    return [Graph(graph.ops[a:b], ()) for a, b in pairwise([0, *starts, len(graph.ops)])]


def layers_that_fit(
    layers: Sequence[Graph],
    family: str,
    free_bytes: int,
    cached_tokens: int,
    cpu_experts: bool = False,
    sequences: int = 1,
    in_blocks: Collection[ops.Attention] = (),
) -> int:
    """How many of the first layers fit, with their caches, the recurrent states of so many
    sequences, and the scratch memory of a prompt. A shared cache counts in its owner's layer."""
    held = widest = copied = state = 0
    for count, whole in enumerate(layers):
        layer = Graph(tuple(op for op in whole.ops if not stays_on_cpu(op, cpu_experts)), ())
        held += sequences * layer.state_bytes(0)
        for op in layer.attentions:
            type = Q8_0 if op in in_blocks else F16
            held += type.row_bytes(math.prod(op.state_shape(cached_tokens)))
        held += sum(tensor.nbytes for op in layer.ops for tensor in weights_of(op).values())
        widest = max([widest, *map(_widest_value, layer.ops)])
        # Two of the widest value are alive at once, beside narrower ones and the masks.
        scratch = PIECE_TOKENS * 4 * (2 * widest + cached_tokens)
        # A recurrence works on a copy of its states, and makes new ones beside them.
        state = max([state, *(4 * math.prod(op.shape) for op in layer.recurrences)])
        scratch += 2 * sequences * state
        # For F32 sums, CUDA widens a 16-bit matrix into a pool, and aborts if that does not fit.
        widened = (m for m in layer.matrices() if m.type in (F16, BF16) and family in CUDA_BUILDS)
        copied = max([copied, *(2 * matrix.nbytes for matrix in widened)])
        if held + scratch + copied + _DRIVER_BYTES > free_bytes:
            return count
    return len(layers)


class LongPieces:
    """Whether a GPU that holds all of a graph has room for LONG_PIECE_TOKENS at once."""

    def __init__(self, graph: Graph) -> None:
        self._widest = max(map(_widest_value, graph.ops))
        self._heads = max((op.heads for op in graph.attentions), default=0)

    def fit(self, free_bytes: int, cached_tokens: int) -> bool:
        """At worst attention is plain, with scores and shares for each head."""
        floats = 4 * self._widest + (1 + 2 * self._heads) * (cached_tokens + LONG_PIECE_TOKENS)
        return LONG_PIECE_TOKENS * 4 * floats + 2 * _DRIVER_BYTES <= free_bytes


def _widest_value(op: ops.Op) -> int:
    """For each token, inside the op too."""
    if isinstance(op, ops.Experts):
        return op.chosen * max(op.out.width, 2 * op.down.width)
    if isinstance(op, ops.Convolve):
        return 2 * op.out.width  # x, its transpose and their result are alive together
    return op.out.width
