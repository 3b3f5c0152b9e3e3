"""The ops run backwards, in numpy: how much each value inside a layer moves the predictions."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ggufsmith.calibrate.products import each, multiply
from ggufsmith.calibrate.recurrent_gradients import convolve_gradients, delta_rule_gradients
from ggufsmith.container import Bytes, Floats, Tensor
from ggufsmith.graph import Graph, ops
from ggufsmith.quant.codec import decode, floats
from ggufsmith.runtime.backends import Batch
from ggufsmith.runtime.backends.numpy import factor_of, gate_of, rope, routed, visits

Values = Mapping[ops.Value, Floats]

_QUERIES_AT_ONCE = 128
# A key this far below the best has no share worth counting, and a lower one would be subnormal.
_LEAST_SCORE = -40


class MatrixUse(NamedTuple):
    """One use of a matrix, over the tokens that reach it."""

    tensor: Tensor
    expert: int  # 0, unless `tensor` is a stack
    x: Floats
    gradient: Floats  # of its outputs
    x_gradient: Floats


class Backward:
    def __init__(self, graph: Graph, seen: Callable[[MatrixUse], None] = lambda _: None) -> None:
        """`seen` is called for each product."""
        self._ops, self._seen = graph.ops, seen
        plain = (matrix for matrix in graph.matrices() if len(matrix.shape) == 2)
        self._stored = {matrix: matrix.read(0, matrix.rows) for matrix in plain}

    def run(self, values: Values, ends: Values, batch: Batch) -> Iterator[tuple[ops.Op, Floats]]:
        """From every op's value, and the gradients of those that are read beyond the graph: each
        op from the last to the first, with the gradient of its value.

        The runs of `batch` start at position 0.
        """
        gradients = dict(ends)
        for op in reversed(self._ops):
            own = gradients.pop(op.out)
            found = self._differentiate(op, values, own, batch)
            for x, part in zip(op.operands().values(), found, strict=True):
                gradients[x] = gradients[x] + part if x in gradients else part
            yield op, own

    def _differentiate(self, op: ops.Op, values: Values, g: Floats, batch: Batch) -> list[Floats]:
        """From `g`, the gradient of the op's value, that of each operand in field order."""
        match op:
            case ops.Source():
                return []
            case ops.Linear():
                for_x = _multiply(g, op.weight, self._stored[op.weight])
                self._seen(MatrixUse(op.weight, 0, values[op.x], g, for_x))
                return [for_x]
            case ops.Experts():
                return self._experts(op, values, g)
            case ops.Columns():
                after = (op.x.width - op.out.width) // op.groups - op.start
                groups = g.reshape(len(g) * op.groups, -1)
                return [np.pad(groups, [(0, 0), (op.start, after)]).reshape(len(g), -1)]
            case ops.Norm():
                return [_norm(op, values[op.x], g)]
            case ops.Rope():
                return [rope(op, g, -batch.positions())]
            case ops.Attention():
                return _by_sequence(_attention, op, values, g, batch)
            case ops.Convolve():
                return _by_sequence(convolve_gradients, op, values, g, batch)
            case ops.DeltaRule():
                return _by_sequence(delta_rule_gradients, op, values, g, batch)
            case ops.Activate():
                return _activation(op, values, g)
            case ops.Add():
                return [g, g]
            case ops.Scale():
                return [g * factor_of(op)]
            case ops.ScaleRows():
                return [g * values[op.factors], np.vecdot(g, values[op.x])[:, None]]
            case ops.Softcap():
                return [g * (1 - np.square(values[op.out] / op.cap))]
        raise NotImplementedError(op)

    def _experts(self, op: ops.Experts, values: Values, g: Floats) -> list[Floats]:
        """The choice of experts has no gradient, but their shares do."""

        def back(stack: Tensor, expert: int, x: Floats, gradient: Floats) -> Floats:
            for_x = _multiply(gradient, stack[expert], stack[expert].stored())
            self._seen(MatrixUse(stack, expert, x, gradient, for_x))
            return for_x

        for_x, by_share = np.zeros_like(values[op.x]), np.zeros_like(values[op.scores])
        for visit in visits(op, values, multiply):
            expert, rows, (*_, activate, down) = visit.expert, visit.rows, visit.ops
            own, x = g[rows] * visit.shares, visit.values[op.x]
            for_hidden = back(op.down, expert, visit.hidden, own)
            for_gate, for_up = _activation(activate, visit.values, for_hidden)
            for_x[rows] += back(op.gate, expert, x, for_gate) + back(op.up, expert, x, for_up)
            # A share times its own gradient, which is the gradient's product with the result.
            by_share[rows, expert] = np.vecdot(for_hidden, visit.hidden)
            by_share[rows, expert] += own @ floats(down.bias)[0] if down.bias else 0
        _, shares = routed(op, values[op.scores])
        return [for_x, by_share - shares * by_share.sum(-1, keepdims=True)]


def _by_sequence(
    function: Callable[..., list[Floats]], op: ops.Op, values: Values, g: Floats, batch: Batch
) -> list[Floats]:
    """`function` takes the op, and one sequence's rows of each operand and of `g`."""
    whole = [*(values[x] for x in op.operands().values()), g]
    found = each(lambda span: function(op, *(x[span[1]] for x in whole)), batch.spans())
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def _multiply(g: Floats, weight: Tensor, stored: Bytes) -> Floats:
    total = np.zeros((len(g), weight.width), np.float32)
    for start, stop in weight.row_blocks(1 << 22, 256):
        total += multiply(g[:, start:stop], decode(stored[start:stop], weight.type))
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


def _activation(op: ops.Activate, values: Values, g: Floats) -> list[Floats]:
    x, times = values[op.x], values[op.times] if op.times else 1
    for_x, for_times = g, g
    if op.function == "clamped_silu":
        for_x, for_times = g * (x < ops.CLAMP), g * (np.abs(times) < ops.CLAMP)
        x, times = np.minimum(x, ops.CLAMP), np.clip(times, -ops.CLAMP, ops.CLAMP) + 1
    gate = gate_of(op.function, x)
    slope = _slope_of_gate(op.function, x, gate)
    if op.function == "sigmoid":
        return [g * slope * times, g * gate] if op.times else [g * slope]
    for_x = for_x * (gate + x * slope) * times
    return [for_x, for_times * gate * x] if op.times else [for_x]


def _slope_of_gate(function: ops.Activation, x: Floats, gate: Floats) -> Floats | float:
    match function:
        case "relu":
            return 0
        case "gelu_erf":
            density: Floats = np.exp(np.maximum(-0.5 * x * x, _LEAST_SCORE)) / (2 * np.pi) ** 0.5
            return density
        case "gelu":
            return gate * (1 - gate) * (2 / np.pi) ** 0.5 * (2 + 6 * 0.044715 * x * x)
        case "silu" | "sigmoid" | "clamped_silu":
            return gate * (1 - gate) * (ops.CLAMPED_SLOPE if function == "clamped_silu" else 1)


def _attention(op: ops.Attention, *sequence: Floats) -> list[Floats]:
    """From one sequence's q, k, v and the result's gradient, the gradients of q, k and v."""
    tokens = len(sequence[0])
    # [kv_heads, heads of each or 1, tokens, head_width]
    q, k, v, g = (
        x.reshape(tokens, op.kv_heads, -1, op.head_width).transpose(1, 2, 0, 3) for x in sequence
    )
    q = q * op.scale
    sinks = floats(op.sinks).reshape(op.kv_heads, -1, 1, 1) if op.sinks else np.float32(-np.inf)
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
        most = np.maximum(shares.max(-1, keepdims=True), sinks)
        shares -= most
        np.exp(np.maximum(shares, _LEAST_SCORE, out=shares), out=shares)
        shares /= shares.sum(-1, keepdims=True) + np.exp(sinks - most)
        for_scores = g[queries] @ v[keys].mT
        for_scores -= np.vecdot(for_scores, shares)[..., None]
        for_scores *= shares
        if op.softcap is not None:
            for_scores *= 1 - np.square(scores / op.softcap)
        for_q[queries] = for_scores @ k[keys] * op.scale
        for_k[keys] += (for_scores.mT @ q[queries]).sum(1, keepdims=True)
        for_v[keys] += (shares.mT @ g[queries]).sum(1, keepdims=True)
    return [x.transpose(2, 0, 1, 3).reshape(tokens, -1) for x in (for_q, for_k, for_v)]
