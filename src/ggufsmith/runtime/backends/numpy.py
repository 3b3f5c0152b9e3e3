"""The reference back end: every op in plain float32 numpy, written to be read."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggufsmith.container import Floats, Tensor
from ggufsmith.graph import Graph, ops
from ggufsmith.quant.codec import decode, floats
from ggufsmith.runtime.backends.base import Backend, Batch, CacheContents, Indices


class NumpyBackend(Backend):
    """Weights stay as stored and are decoded a block at a time, so memory stays small."""

    cache_dtype = np.float32

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # sequence -> attention op -> keys and values, [2, positions, kv_heads * head_width]
        self._caches: dict[int, dict[ops.Attention, Floats]] = {}

    def _step(self, batch: Batch) -> list[Floats]:
        last_reader = {x: op for op in self.graph.ops for x in op.operands().values()}
        values: dict[ops.Value, Floats] = {}
        for op in self.graph.ops:
            values[op.out] = np.asarray(self._execute(op, values, batch), np.float32)
            for x in set(op.operands().values()):
                if last_reader[x] is op and x not in self.graph.results:
                    del values[x]
        return [values[result].copy() for result in self.graph.results]

    def read_cache(self, sequence: int, length: int) -> CacheContents:
        return [self._caches[sequence][op][:, :length].copy() for op in self.graph.attentions]

    def write_cache(self, sequence: int, contents: CacheContents) -> None:
        layers = zip(self.graph.attentions, contents, strict=True)
        self._caches[sequence] = {op: kv.astype(np.float32) for op, kv in layers}

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def close(self) -> None:
        self._caches.clear()

    def _execute(self, op: ops.Op, values: dict[ops.Value, Floats], batch: Batch) -> ArrayLike:
        match op:
            case ops.Input():
                assert batch.hidden is not None
                return batch.hidden
            case ops.Embed():
                rows = batch.tokens if op.by == "token" else batch.positions()
                return np.concatenate([floats(op.table, row, row + 1) for row in rows.tolist()])
            case ops.Linear():
                return _biased(_multiply(values[op.x], op.weight), op.bias)
            case ops.Columns():
                return values[op.x][:, op.start : op.start + op.out.width]
            case ops.Norm():
                return _norm(op, values[op.x])
            case ops.Rope():
                return rope(op, values[op.x], batch.positions())
            case ops.Attention():
                return self._attention(op, values[op.q], values[op.k], values[op.v], batch)
            case ops.Activate():
                activated = _activate(op.function, values[op.x])
                return activated if op.times is None else activated * values[op.times]
            case ops.Add():
                return values[op.x] + values[op.y]
            case ops.Scale():
                return values[op.x] * op.factor
            case ops.Softcap():
                return op.cap * np.tanh(values[op.x] / op.cap)
            case ops.Outputs():
                return values[op.x][batch.outputs]
        raise NotImplementedError(op)

    def _attention(
        self, op: ops.Attention, q: Floats, k: Floats, v: Floats, batch: Batch
    ) -> Floats:
        attended, first = [], 0
        for run in batch.runs:
            rows = slice(first, first + run.count)
            cache = self._caches.setdefault(run.sequence, {})
            new = np.stack([k[rows], v[rows]])
            cache[op] = np.concatenate([cache[op][:, : run.start], new], 1) if run.start else new
            attended.append(_attend(op, q[rows], *cache[op]))
            first += run.count
        return np.concatenate(attended)


def _multiply(x: Floats, weight: Tensor) -> Floats:
    stored = weight.mapped() if weight.mapped else None
    out = np.empty((len(x), weight.rows), np.float32)
    for start, stop in weight.row_blocks():
        block = weight.read(start, stop) if stored is None else stored[start:stop]
        out[:, start:stop] = x @ decode(block, weight.type).T
    return out


def _biased(x: Floats, bias: Tensor | None) -> Floats:
    return x if bias is None else x + floats(bias)[0]


def _norm(op: ops.Norm, x: Floats) -> Floats:
    groups = x.reshape(-1, op.group)
    if op.kind == "layer":
        groups = groups - groups.mean(-1, keepdims=True)
    groups = groups / np.sqrt(np.square(groups).mean(-1, keepdims=True) + op.epsilon)
    if op.weight is not None:
        groups = groups * floats(op.weight)[0]
    return _biased(groups, op.bias).reshape(x.shape)


def rope(op: ops.Rope, x: Floats, positions: Indices) -> Floats:
    pairs = len(op.frequencies)
    angles = positions.astype(np.float32)[:, None, None] * op.frequencies  # [tokens, 1, pairs]
    cos, sin = np.cos(angles), np.sin(angles)
    if op.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    heads = x.reshape(len(x), -1, op.head_width)
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return rotated.reshape(x.shape)


def _attend(op: ops.Attention, q: Floats, keys: Floats, values: Floats) -> Floats:
    """The queries are the last len(q) of the len(keys) positions."""
    distance = np.arange(len(keys) - len(q), len(keys))[:, None] - np.arange(len(keys))
    visible = (distance >= 0) & (distance < (op.window or len(keys)))  # [queries, keys]
    out = np.empty_like(q)
    for head in range(op.heads):
        kv_head = head // (op.heads // op.kv_heads)
        own = slice(head * op.head_width, (head + 1) * op.head_width)
        shared = slice(kv_head * op.head_width, (kv_head + 1) * op.head_width)
        scores = q[:, own] @ keys[:, shared].T * op.scale
        if op.softcap is not None:
            scores = op.softcap * np.tanh(scores / op.softcap)
        scores = np.where(visible, scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        out[:, own] = shares / shares.sum(-1, keepdims=True) @ values[:, shared]
    return out


def _activate(function: ops.Activation, x: Floats) -> NDArray[Any]:
    match function:
        case "silu":  # sigmoid(x) = (1 + tanh(x / 2)) / 2, which cannot overflow
            return 0.5 * x * (1 + np.tanh(0.5 * x))
        case "gelu":
            return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
        case "relu":
            return np.maximum(x, 0)
