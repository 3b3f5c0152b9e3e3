"""The ops run backwards, in numpy: how much each value inside a layer moves the predictions."""

from collections.abc import Iterator, Mapping

import numpy as np

from ggufsmith.calibrate.products import each, multiply
from ggufsmith.container import Floats, Tensor
from ggufsmith.graph import Graph, ops
from ggufsmith.quant.codec import decode, floats
from ggufsmith.runtime.backends import Batch
from ggufsmith.runtime.backends.numpy import rope

Values = Mapping[ops.Value, Floats]

_QUERIES_AT_ONCE = 128
# A key this far below the best has no share worth counting, and a lower one would be subnormal.
_LEAST_SCORE = -40


class Backward:
    def __init__(self, graph: Graph) -> None:
        self._ops = graph.ops
        self._stored = {matrix: matrix.read(0, matrix.rows) for matrix, _ in graph.matrices()}

    def run(
        self, values: Values, gradient: Floats, batch: Batch
    ) -> Iterator[tuple[ops.Op, Floats, Values]]:
        """From every op's value, and the last one's gradient: each op from the last to the first,
        the gradient of its value, and what it adds to that of each operand.

        The runs of `batch` start at position 0.
        """
        gradients = {self._ops[-1].out: gradient}
        for op in reversed(self._ops):
            own = gradients.pop(op.out)
            found = self._differentiate(op, values, own, batch)
            parts = list(zip(op.operands().values(), found, strict=True))
            for x, part in parts:
                gradients[x] = gradients[x] + part if x in gradients else part
            yield op, own, dict(parts)

    def _differentiate(self, op: ops.Op, values: Values, g: Floats, batch: Batch) -> list[Floats]:
        """From `g`, the gradient of the op's value, that of each operand in field order."""
        match op:
            case ops.Source():
                return []
            case ops.Linear():
                return [self._multiply(g, op.weight)]
            case ops.Columns():
                return [np.pad(g, [(0, 0), (op.start, op.x.width - op.start - op.out.width)])]
            case ops.Norm():
                return [_norm(op, values[op.x], g)]
            case ops.Rope():
                return [rope(op, g, -batch.positions())]
            case ops.Attention():
                ends = np.cumsum([run.count for run in batch.runs])[:-1]
                whole = values[op.q], values[op.k], values[op.v], g
                sequences = zip(*(np.split(x, ends) for x in whole), strict=True)
                parts = zip(*each(lambda one: _attention(op, *one), sequences), strict=True)
                return [np.concatenate(part) for part in parts]
            case ops.Activate():
                x = values[op.x]
                gate, slope = _gate_and_slope(op.function, x)
                if op.times is None:
                    return [g * slope]
                return [g * slope * values[op.times], g * gate * x]
            case ops.Add():
                return [g, g]
            case ops.Scale():
                return [g * op.factor]
            case ops.Softcap():
                return [g * (1 - np.square(values[op.out] / op.cap))]
        raise NotImplementedError(op)

    def _multiply(self, g: Floats, weight: Tensor) -> Floats:
        total = np.zeros((len(g), weight.width), np.float32)
        for start, stop in weight.row_blocks(1 << 22, 256):
            total += multiply(
                g[:, start:stop], decode(self._stored[weight][start:stop], weight.type)
            )
        return total


def _norm(op: ops.Norm, x: Floats, gradient: Floats) -> Floats:
    groups, g = x.reshape(-1, op.group), gradient.reshape(-1, op.group)
    if op.weight is not None:
        g = g * floats(op.weight)[0]
    if op.kind == "layer":
        groups, g = groups - groups.mean(-1, keepdims=True), g - g.mean(-1, keepdims=True)
    square = np.vecdot(groups, groups)[:, None] / op.group + op.epsilon
    along = np.vecdot(groups, g)[:, None] / (op.group * square)
    result: Floats = (g - groups * along) / np.sqrt(square)
    return result.reshape(x.shape)


def _gate_and_slope(function: ops.Activation, x: Floats) -> tuple[Floats, Floats]:
    """Each function is x * gate(x); the slope is that of the product."""
    match function:
        case "relu":
            gate = (x > 0).astype(np.float32)
            return gate, gate
        case "silu":
            inner, stretch = 0.5 * x, x
        case "gelu":
            linear, square = (2 / np.pi) ** 0.5 * x, 0.044715 * x * x
            inner, stretch = linear * (1 + square), linear * (2 + 6 * square)
    gate = 0.5 + 0.5 * np.tanh(inner)
    return gate, gate * (1 + (1 - gate) * stretch)


def _attention(op: ops.Attention, *sequence: Floats) -> list[Floats]:
    """From one sequence's q, k, v and the result's gradient, the gradients of q, k and v."""
    tokens = len(sequence[0])
    # [kv_heads, heads of each or 1, tokens, head_width]
    q, k, v, g = (
        x.reshape(tokens, op.kv_heads, -1, op.head_width).transpose(1, 2, 0, 3) for x in sequence
    )
    q = q * op.scale
    for_q, for_k, for_v = np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        stop = min(start + _QUERIES_AT_ONCE, tokens)
        queries, keys = np.s_[:, :, start:stop], np.s_[:, :, :stop]
        distance = np.arange(start, stop)[:, None] - np.arange(stop)
        visible = (distance >= 0) & (distance < (op.window or tokens))
        scores = q[queries] @ k[keys].mT
        if op.softcap is not None:
            scores = op.softcap * np.tanh(scores / op.softcap)
        shares = scores + np.where(visible, np.float32(0), -np.inf)
        shares -= shares.max(-1, keepdims=True)
        np.exp(np.maximum(shares, _LEAST_SCORE, out=shares), out=shares)
        shares /= shares.sum(-1, keepdims=True)
        for_scores = g[queries] @ v[keys].mT
        for_scores -= np.vecdot(for_scores, shares)[..., None]
        for_scores *= shares
        if op.softcap is not None:
            for_scores *= 1 - np.square(scores / op.softcap)
        for_q[queries] = for_scores @ k[keys] * op.scale
        for_k[keys] += (for_scores.mT @ q[queries]).sum(1, keepdims=True)
        for_v[keys] += (shares.mT @ g[queries]).sum(1, keepdims=True)
    return [x.transpose(2, 0, 1, 3).reshape(tokens, -1) for x in (for_q, for_k, for_v)]
