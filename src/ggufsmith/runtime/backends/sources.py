"""The values that a graph starts from, which the host makes for every back end."""

import numpy as np

from ggufsmith.container import Floats, Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.quant.codec import decode
from ggufsmith.runtime.backends.base import Batch, Indices


def source_rows(op: ops.Source, batch: Batch) -> Floats:
    match op:
        case ops.Embed():
            rows = batch.tokens if op.by == "token" else batch.positions()
            return _look_up(op.table, rows, op.by)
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


def _look_up(table: Tensor, indices: Indices, what: str) -> Floats:
    """By `read`, so that a table is never resident: a tied one is held only as the head."""
    rows = indices.tolist()
    stored = {}
    for row in set(rows):
        if not 0 <= row < table.rows:
            raise Error(f"{what} {row} is outside {table.name}, which has {table.rows} rows")
        stored[row] = table.read(row, row + 1)
    values = decode(np.concatenate([stored[row] for row in rows]), table.type)
    return np.ascontiguousarray(values, np.float32).reshape(len(rows), table.width)
