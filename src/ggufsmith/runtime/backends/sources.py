"""The values that a graph starts from, which the host makes for every back end."""

from collections.abc import Iterable

import numpy as np

from ggufsmith.container import Bytes, Floats, Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.quant.codec import decode
from ggufsmith.runtime.backends.base import Batch, Indices


def source_rows(op: ops.Source, batch: Batch, mapped: bool = False) -> Floats:
    """Through the mapping, a look-up is many times as fast, but the table becomes resident."""
    match op:
        case ops.Embed(by="first"):
            return _look_up(op.table, np.zeros_like(batch.tokens), "row", mapped)
        case ops.Embed():
            rows = batch.tokens if op.by == "token" else batch.positions()
            return _look_up(op.table, rows, op.by, mapped)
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


def _look_up(table: Tensor, indices: Indices, what: str, mapped: bool) -> Floats:
    rows = indices.tolist()
    places = {row: place for place, row in enumerate(sorted(set(rows)))}
    for row in (min(places), max(places)):
        if not 0 <= row < table.rows:
            raise Error(f"{what} {row} is outside {table.name}, which has {table.rows} rows")
    stored = table.mapped()[list(places)] if mapped and table.mapped else _read(table, places)
    distinct = np.asarray(decode(stored, table.type), np.float32).reshape(len(places), table.width)
    return distinct.take([places[row] for row in rows], axis=0)


def _read(table: Tensor, ascending: Iterable[int]) -> Bytes:
    """So that a table is never resident: a tied one is held only as the head."""
    spans: list[list[int]] = []  # neighbours, as positions are, take one read
    for row in ascending:
        if spans and spans[-1][1] == row:
            spans[-1][1] += 1
        else:
            spans.append([row, row + 1])
    return np.concatenate([table.read(*span) for span in spans])
