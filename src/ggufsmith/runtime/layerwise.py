"""Runs a model a layer at a time, so that memory follows the widest layer and not the model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.graph import Layer, Value
from ggufsmith.runtime.backends import Batch, Indices, Placement, Run, open_backend

HELD_TOKENS = 16384  # whose hidden states are in memory at once
_STEP_TOKENS = 1024


def run_layer(layer: Layer, chunks: Indices, hidden: Floats | None, placement: Placement) -> Floats:
    """From the layer's inputs, its outputs. Both lie side by side, in a row for each token."""
    result = np.empty((chunks.size, total_width(layer.outputs)), np.float32)
    with open_backend(layer.graph(), placement) as backend:
        whole = batches(chunks, hidden)
        for rows, batch in _in_steps(whole) if backend.is_causal else whole:
            np.concatenate(backend.step(batch), axis=1, out=result[rows])
    return result


def total_width(values: Iterable[Value]) -> int:
    return sum(x.width for x in values)


def widest_hidden(layers: Iterable[Layer]) -> int:
    """The most columns that one layer hands to the next."""
    return max(total_width(layer.inputs) for layer in layers)


def apart(values: Sequence[Value], hidden: Floats) -> dict[Value, Floats]:
    """Each value's own columns, as a view."""
    ends = np.cumsum([x.width for x in values])
    return dict(zip(values, np.split(hidden, ends, axis=1), strict=False))


def groups(chunks: Indices) -> list[Indices]:
    """Few enough chunks in each to take them through the layers together."""
    step = max(1, HELD_TOKENS // chunks.shape[1])
    return [chunks[first : first + step] for first in range(0, len(chunks), step)]


def batches(
    chunks: Indices, hidden: Floats | None = None, tokens: int = _STEP_TOKENS
) -> Iterator[tuple[slice, Batch]]:
    """About `tokens` at a time, each chunk a sequence of its own, with their rows of `hidden`."""
    length = chunks.shape[1]
    step = max(1, tokens // length)
    for first in range(0, len(chunks), step):
        ids = chunks[first : first + step].ravel()
        runs = [Run(sequence, 0, length) for sequence in range(len(ids) // length)]
        rows, outputs = slice(first * length, first * length + len(ids)), np.arange(len(ids))
        states = None if hidden is None else hidden[rows]
        yield rows, Batch(ids, runs, outputs.astype(np.int32), states)


def _in_steps(whole: Iterable[tuple[slice, Batch]]) -> Iterator[tuple[slice, Batch]]:
    """A chunk that is longer than a step goes through the KV cache, which bounds scratch memory."""
    for rows, batch in whole:
        if len(batch.runs) > 1:
            yield rows, batch
            continue
        for start in range(0, len(batch.tokens), _STEP_TOKENS):
            part = slice(start, start + _STEP_TOKENS)
            ids, hidden = batch.tokens[part], None if batch.hidden is None else batch.hidden[part]
            first = rows.start + start
            step = replace(Batch.whole(ids, start, hidden), text_lengths={0: len(batch.tokens)})
            yield slice(first, first + len(ids)), step
