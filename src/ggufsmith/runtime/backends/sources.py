"""The values that a graph starts from, which the host makes for every back end."""

from collections.abc import Iterable

import numpy as np

from ggufsmith.container import Bytes, Floats, Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.quant.codec import decode
from ggufsmith.runtime.backends.base import Batch


def source_rows(op: ops.Source, batch: Batch, mapped: bool = False) -> Floats:
    """Through the mapping, a look-up is many times as fast, but the table becomes resident."""
    match op:
        case ops.Embed():
            stored, places = stored_rows(op, batch, mapped)
            distinct = np.asarray(decode(stored, op.table.type), np.float32)
            return distinct.reshape(len(stored), op.table.width).take(places, axis=0)
        case ops.Temperature():
            periods = batch.positions()[:, None] // op.period
            return np.asarray(1 + op.beta * np.log1p(periods), np.float32)
        case ops.TextIs():
            answers = [[(batch.text_length(run) > op.limit) == op.longer] for run in batch.runs]
            return np.repeat(
                np.array(answers, np.float32), [run.count for run in batch.runs], axis=0
            )
        case ops.Input():
            return _columns(batch, op.start, op.start + op.out.width)
    raise NotImplementedError(op)


def _columns(batch: Batch, start: int, stop: int) -> Floats:
    hidden, tokens = batch.hidden, len(batch.tokens)
    if hidden is None or hidden.ndim != 2 or len(hidden) != tokens or hidden.shape[1] < stop:
        raise Error(f"this part of a model needs hidden states of shape {tokens, stop}")
    return np.array(hidden[:, start:stop], np.float32, order="C")


def stored_rows(op: ops.Embed, batch: Batch, mapped: bool) -> tuple[Bytes, list[int]]:
    """The distinct rows that a batch needs, not yet decoded, and each token's place among them."""
    table = op.table
    if op.by == "first":
        what, rows = "row", [0] * len(batch.tokens)
    else:
        what, rows = op.by, (batch.tokens if op.by == "token" else batch.positions()).tolist()
    places = {row: place for place, row in enumerate(sorted(set(rows)))}
    for row in (min(places), max(places)):
        if not 0 <= row < table.rows:
            raise Error(f"{what} {row} is outside {table.name}, which has {table.rows} rows")
    stored = table.mapped()[list(places)] if mapped and table.mapped else _read(table, places)
    return stored, [places[row] for row in rows]


def _read(table: Tensor, ascending: Iterable[int]) -> Bytes:
    """So that a table is never resident: a tied one is held only as the head."""
    spans: list[list[int]] = []  # neighbours, as positions are, take one read
    for row in ascending:
        if spans and spans[-1][1] == row:
            spans[-1][1] += 1
        else:
            spans.append([row, row + 1])
    return np.concatenate([table.read(*span) for span in spans])
