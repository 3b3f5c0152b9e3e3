"""The memory that a model takes at its peak, with one sequence that fills a context.

It describes the cpu back end. No figure depends on the machine that works it out, since `--fit`
must choose the same types everywhere.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ggufsmith import arch
from ggufsmith.container import F16, F32, Tensor, TensorType, Weights
from ggufsmith.container.types import KERNEL_TYPES
from ggufsmith.graph import Graph
from ggufsmith.native.runner.binding import usable
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.cpu.cache import full_cache_bytes
from ggufsmith.runtime.backends.cpu.lowering import arena_row_bytes
from ggufsmith.runtime.backends.cpu.states import StateLayout
from ggufsmith.runtime.backends.snapshots import most_snapshots
from ggufsmith.runtime.pace import MOST_STEP_TOKENS
from ggufsmith.runtime.speculation.speculator import MOST_GUESSES

USUAL_CONTEXT = 4096
_PANEL = 32  # AVX-512's, which is the widest
# Python, numpy and the template's process, and then the tokenizer's tables for each token and each
# merge. Both are rounded up from chats with seven real vocabularies, of up to 262,144 tokens.
_PROGRAM_BYTES, _STRING_BYTES = 105_000_000, 220
_POSITION_BYTES = 1024  # the text's ids, lookup's index of them, and 16 threads' attention scores


class Footprint(NamedTuple):
    """In bytes."""

    weights: int  # tables that are only looked up too, since other runtimes keep them in memory
    cache: int  # keys and values; and recurrent states, with their snapshots
    working: int  # the values of the longest step
    program: int

    @property
    def total(self) -> int:
        return sum(self)


def footprint(
    weights: Weights,
    context: int,
    cache_type: TensorType = F16,
    types: Mapping[str, TensorType] | None = None,
) -> Footprint:
    """`types` are those that the tensors will have. Raises for a model that we cannot run."""
    graph = arch.trace(weights).selecting_outputs()
    step = min(context, MOST_STEP_TOKENS) if graph.is_causal else context
    in_blocks = cache_type.quantized and graph.is_causal
    caches = [full_cache_bytes(op, context, step, _PANEL, in_blocks) for op in graph.attentions]
    states = StateLayout(graph.recurrences, _PANEL).nbytes
    # A cache that grows, or a snapshot that replaces another, stands beside the old one at first.
    working = max([states, *caches]) + context * _POSITION_BYTES + _step_bytes(graph, step)
    strings = sum(len(value) for value in weights.metadata.values() if isinstance(value, list))
    tensors = weights.tensors.values()
    return Footprint(
        sum(loaded_bytes(t, types[t.name] if types else t.type) for t in tensors),
        sum(caches) + (1 + most_snapshots(context)) * states if graph.is_causal else 0,
        working,
        _PROGRAM_BYTES + strings * _STRING_BYTES,
    )


def loaded_bytes(tensor: Tensor, type: TensorType) -> int:
    """A matrix lies in panels, whose rows are a little longer than the file's for some types."""
    if len(tensor.shape) == 1:
        return tensor.bytes_as(F32)
    loaded = type if type in KERNEL_TYPES else F16
    rows = tensor.rows // tensor.shape[-2] * round_up(tensor.shape[-2], _PANEL)
    return rows * usable()[-1].packed_row_bytes(loaded.id, tensor.width)


def _step_bytes(graph: Graph, tokens: int) -> int:
    for_token, for_output = arena_row_bytes(graph, usable()[-1])
    # Outside the arena lie the results, and the sources, which are read, decoded and put in order.
    for_token += 3 * 4 * sum(op.out.width for op in graph.sources)
    for_output += 4 * graph.results[0].width
    return tokens * for_token + (1 + MOST_GUESSES if graph.is_causal else tokens) * for_output
