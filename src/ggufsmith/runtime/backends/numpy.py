"""The reference back end: every op in plain float32 numpy, written to be read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggufsmith.container import F16, Floats, Tensor, TensorType
from ggufsmith.graph import Graph, ops
from ggufsmith.quant.codec import decode, floats
from ggufsmith.runtime.backends.base import Backend, Batch, CacheContents, Indices
from ggufsmith.runtime.backends.blocks import BLOCK, from_blocks, to_blocks
from ggufsmith.runtime.backends.checks import check_shapes
from ggufsmith.runtime.backends.recurrences import convolve, delta_rule, settled, sigmoid
from ggufsmith.runtime.backends.sources import source_rows

Matmul = Callable[[Floats, Floats], Floats]

# erf(x) = 1 - polynomial(t) * exp(-x^2) within 1.5e-7, with t = 1 / (1 + 0.3275911 x) (Abramowitz
# and Stegun, 7.1.26). The highest power comes first.
_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


class _Cached(NamedTuple):
    first: int  # position
    kv: NDArray[Any]  # keys and values, [2, positions, kv_heads * head_width], or in blocks

    def between(self, start: int, stop: int) -> NDArray[Any]:
        return self.kv[:, max(0, start - self.first) : stop - self.first]


class NumpyBackend(Backend):
    """Weights stay as stored and are decoded a block at a time, so memory stays small."""

    cache_dtype = np.float32

    def __init__(
        self, graph: Graph, matmul: Matmul = np.matmul, cache_type: TensorType = F16
    ) -> None:
        super().__init__(graph, cache_type)
        self._matmul = matmul
        self._caches: dict[int, dict[ops.Attention, _Cached]] = {}  # by sequence
        self._states: dict[int, dict[ops.Recurrence, Floats]] = {}
        self._selected = check_shapes(graph)

    def _step(self, batch: Batch) -> list[Floats]:
        last_reader = {x: op for op in self.graph.ops for x in op.operands().values()}
        values: dict[ops.Value, Floats] = {}
        for op in self.graph.ops:
            values[op.out] = np.asarray(self._execute(op, values, batch), np.float32)
            for x in set(op.operands().values()):
                if last_reader[x] is op and x not in self.graph.results:
                    del values[x]
        return [values[result].copy() for result in self.graph.results]

    def _read_cache(self, sequence: int, firsts: list[int], length: int) -> CacheContents:
        layers = zip(self.graph.attentions, firsts, strict=True)
        return [self._caches[sequence][op].between(first, length).copy() for op, first in layers]

    def _write_cache(self, sequence: int, contents: CacheContents, length: int) -> None:
        layers = zip(self.graph.attentions, contents, strict=True)
        self._caches[sequence] = {op: _Cached(length - kv.shape[1], kv.copy()) for op, kv in layers}

    def _read_states(self, sequence: int, length: int) -> list[Floats]:
        return [self._states[sequence][op].copy() for op in self.graph.recurrences]

    def _write_states(self, sequence: int, states: list[Floats], length: int) -> None:
        pairs = zip(self.graph.recurrences, states, strict=True)
        self._states[sequence] = {op: settled(op, state) for op, state in pairs}

    def _release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)
        self._states.pop(sequence, None)

    def close(self) -> None:
        self._caches.clear()
        self._states.clear()

    def _execute(self, op: ops.Op, values: dict[ops.Value, Floats], batch: Batch) -> ArrayLike:
        match op:
            case ops.Source():
                return source_rows(op, batch)
            case ops.Linear():
                return _linear(op, values[op.x], self._matmul)
            case ops.Experts():
                out = np.zeros((len(values[op.x]), op.out.width), values[op.x].dtype)
                for visit in visits(op, values, self._matmul):
                    result = _linear(visit.ops[-1], visit.hidden, self._matmul)
                    result += _gain(op, "down", visit.expert, visit.hidden)
                    out[visit.rows] += visit.shares * result
                return out
            case ops.Columns():
                groups = values[op.x].reshape(-1, op.x.width // op.groups)
                stop = op.start + op.out.width // op.groups
                return groups[:, op.start : stop].reshape(-1, op.out.width)
            case ops.Norm():
                return _norm(op, values[op.x])
            case ops.Rope():
                return rope(op, values[op.x], batch.positions()[self._rows(op, batch)])
            case ops.Attention():
                return self._attention(op, values[op.q], values[op.k], values[op.v], batch)
            case ops.SharedAttention():
                return self._shared_attention(op, values[op.q], batch)
            case ops.Convolve():
                return self._recur(op, convolve, values, batch)
            case ops.DeltaRule():
                return self._recur(op, delta_rule, values, batch)
            case ops.Activate():
                return _activate(op, values)
            case ops.Add():
                return values[op.x] + values[op.y]
            case ops.Scale():
                return values[op.x] * factor_of(op)
            case ops.ScaleRows():
                return values[op.x] * values[op.factors]
            case ops.Softcap():
                return op.cap * np.tanh(values[op.x] / op.cap)
            case ops.Outputs():
                return values[op.x][batch.outputs]
        raise NotImplementedError(op)

    def _rows(self, op: ops.Op, batch: Batch) -> NDArray[np.integer]:
        """Those of the batch that the op works on."""
        return batch.outputs if op.out in self._selected else np.arange(len(batch.tokens))

    def _recur(
        self,
        op: ops.Recurrence,
        function: Callable[..., tuple[Floats, Floats]],
        values: dict[ops.Value, Floats],
        batch: Batch,
    ) -> Floats:
        results = []
        for run, rows in batch.spans():
            states = self._states.setdefault(run.sequence, {})
            state = states[op] if run.start else np.zeros(op.shape, np.float32)
            result, states[op] = function(
                op, state, *(values[x][rows] for x in op.operands().values())
            )
            results.append(result)
        return np.concatenate(results)

    def _shared_attention(self, op: ops.SharedAttention, q: Floats, batch: Batch) -> Floats:
        out, rows = np.empty_like(q), self._rows(op, batch)
        for run, span in batch.spans():
            own = (span.start <= rows) & (rows < span.stop)
            cached = self._caches[run.sequence][op.owner]
            places = rows[own] - span.start + run.start - cached.first
            out[own] = _attend(op.owner, q[own], places, cached.kv)
        return out

    def _attention(
        self, op: ops.Attention, q: Floats, k: Floats, v: Floats, batch: Batch
    ) -> Floats:
        attended = []
        for run, rows in batch.spans():
            cache = self._caches.setdefault(run.sequence, {})
            new, stop = np.stack([k[rows], v[rows]]), run.start + run.count
            kv: NDArray[Any] = to_blocks(op, new) if op in self.in_blocks else new
            if run.start:
                oldest = op.oldest_seen(min(run.start, stop - ops.REWIND))
                kv = np.concatenate([cache[op].between(oldest, run.start), kv], 1)
            cache[op] = _Cached(stop - kv.shape[1], kv)
            places = np.arange(kv.shape[1] - run.count, kv.shape[1])
            attended.append(_attend(op, q[rows], places, kv))
        return np.concatenate(attended)


class Visit(NamedTuple):
    """One expert, and the tokens that chose it."""

    expert: int
    rows: NDArray[np.intp]
    shares: Floats  # [rows, 1]
    ops: tuple[ops.Linear, ops.Linear, ops.Activate, ops.Linear]
    values: dict[ops.Value, Floats]  # for those rows: the input, and those of all ops but the last

    @property
    def hidden(self) -> Floats:
        return self.values[self.ops[-1].x]


def routed(op: ops.Experts, scores: Floats) -> tuple[NDArray[np.bool_], Floats]:
    """[tokens, experts]: which are chosen, and the softmax that gives those their shares."""
    is_chosen = np.zeros(scores.shape, np.bool_)
    np.put_along_axis(is_chosen, np.argsort(-scores, -1, "stable")[:, : op.chosen], True, -1)
    left_out = np.where(is_chosen | (not op.normalized), np.float32(0), np.float32(np.inf))
    return is_chosen, _softmax(scores - left_out)  # in which a NaN still spreads


def visits(
    op: ops.Experts, values: Mapping[ops.Value, Floats], matmul: Matmul = np.matmul
) -> Iterator[Visit]:
    is_chosen, shares = routed(op, values[op.scores])
    shares = shares if op.scales is None else shares * floats(op.scales)
    for expert in np.flatnonzero(is_chosen.any(0)).tolist():
        rows = np.flatnonzero(is_chosen[:, expert])
        gate, up, activate, _ = own = op.expert(expert)
        x = values[op.x][rows]
        inner = {op.x: x, gate.out: _linear(gate, x, matmul), up.out: _linear(up, x, matmul)}
        inner[gate.out] += _gain(op, "gate", expert, x)
        inner[up.out] += _gain(op, "up", expert, x)
        inner[activate.out] = _activate(activate, inner)
        yield Visit(expert, rows, shares[rows, expert, None], own, inner)


def _gain(op: ops.Experts, stack: str, expert: int, x: Floats) -> Floats | float:
    """What an adapter adds to the product of one expert's matrix."""
    if (product := op.products.get(stack)) is None:
        return 0
    return x @ floats(product.down[expert]).T @ floats(product.up[expert]).T


def _linear(op: ops.Linear, x: Floats, matmul: Matmul = np.matmul) -> Floats:
    weight = op.weight
    stored = weight.mapped() if weight.mapped else None
    out = np.empty((len(x), weight.rows), x.dtype)
    for start, stop in weight.row_blocks(1 << 22):
        block = weight.read(start, stop) if stored is None else stored[start:stop]
        out[:, start:stop] = matmul(x, decode(block, weight.type).T)
    return _biased(out, op.bias)


def factor_of(op: ops.Scale, read: Callable[[Tensor], Floats] = floats) -> float:
    return op.factor * (float(read(op.weight)[0, 0]) if op.weight else 1)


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
    cos, sin = op.length * np.cos(angles), op.length * np.sin(angles)
    if op.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    heads = x.reshape(len(x), op.x.width // op.head_width, op.head_width)
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return rotated.reshape(x.shape)


def _attend(op: ops.Attention, q: Floats, places: NDArray[np.integer], kv: NDArray[Any]) -> Floats:
    """`places` are those of the queries' own keys, among the cached ones."""
    keys, values = from_blocks(op, kv) if kv.dtype == BLOCK else kv
    distance = places[:, None] - np.arange(len(keys))
    is_ahead = (distance < 0) & op.causal
    visible = ~is_ahead & (distance < (op.window or len(keys)))  # [queries, keys]
    sinks = np.full(op.heads, -np.inf, np.float32) if op.sinks is None else floats(op.sinks)[0]
    out = np.empty_like(q)
    for head in range(op.heads):
        kv_head = head // (op.heads // op.kv_heads)
        own = slice(head * op.head_width, (head + 1) * op.head_width)
        shared = slice(kv_head * op.head_width, (kv_head + 1) * op.head_width)
        scores = q[:, own] @ keys[:, shared].T * op.scale
        if op.softcap is not None:
            scores = op.softcap * np.tanh(scores / op.softcap)
        scores = np.insert(np.where(visible, scores, -np.inf), 0, sinks[head], axis=1)
        out[:, own] = _softmax(scores)[:, 1:] @ values[:, shared]
    return out


def _softmax(scores: Floats) -> Floats:
    shares: Floats = np.exp(scores - scores.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def _activate(op: ops.Activate, values: Mapping[ops.Value, Floats]) -> Floats:
    x, times = values[op.x], values[op.times] if op.times else 1
    if op.function == "sigmoid":
        return sigmoid(x) * times
    if op.function == "clamped_silu":
        x, times = np.minimum(x, ops.CLAMP), np.clip(times, -ops.CLAMP, ops.CLAMP) + 1
    activated: Floats = x * gate_of(op.function, x) * times
    return activated


def gate_of(function: ops.Activation, x: Floats) -> NDArray[Any]:
    """Each function is x * gate(x), but for sigmoid, which is the gate alone."""
    match function:
        case "silu" | "sigmoid":
            return sigmoid(x)
        case "clamped_silu":
            return gate_of("silu", ops.CLAMPED_SLOPE * x)
        case "gelu":
            return 0.5 + 0.5 * np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))
        case "gelu_erf":
            t = 1 / (1 + 0.3275911 * 0.5**0.5 * np.abs(x))
            tail = 0.5 * np.polyval(np.array(_ERF, x.dtype), t) * np.exp(-0.5 * x * x)
            return np.where(x < 0, tail, 1 - tail)
        case "relu":
            return (x > 0).astype(x.dtype)
