"""Turns the recurrences into ggml's ops, one group of runs at a time.

Comments give shapes in our order, and ggml's arguments have them the other way round.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

from ggufsmith.container import F32
from ggufsmith.graph import ops
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import I32, Handle
from ggufsmith.runtime.backends.ggml.limits import lacks_recurrent_kernel
from ggufsmith.runtime.backends.ggml.nodes import Nodes
from ggufsmith.runtime.backends.ggml.states import Group, slot_shape
from ggufsmith.runtime.backends.ggml.weights import LoadedWeights

TENSORS_PER_GROUP = 32  # a delta rule makes 29, and a convolution 16


def has_kernel(gpu: Device, op: ops.Recurrence) -> bool:
    if lacks_recurrent_kernel(op):
        return False
    nodes = Nodes(gpu.ggml, TENSORS_PER_GROUP)
    with nodes.arena as trial:
        if isinstance(op, ops.DeltaRule):
            keys, values = (
                trial.matrix(F32.id, n, op.head_width) for n in (op.key_heads, op.heads)
            )
            gate, state = trial.matrix(F32.id, op.heads, 1), trial.matrix(F32.id, *op.shape)
            return gpu.supports(_delta_net(nodes, op, 1, state, keys, keys, values, gate, gate))
        window = trial.matrix(F32.id, op.out.width, op.shape[0] + 1)
        return gpu.supports(nodes("ssm_conv", window, window))


class LoweredRecurrence:
    """Its inputs are named ("slots", number of the group, height of a slot)."""

    def __init__(
        self, nodes: Nodes, op: ops.Recurrence, weights: LoadedWeights, pool: Handle, home: Device
    ) -> None:
        self._node, self._op, self._weights = nodes, op, weights
        self._pool, self._home = pool, home

    def result(self, values: Mapping[ops.Value, Handle], groups: Sequence[Group]) -> Handle:
        node, op, (height, width) = self._node, self._op, slot_shape(self._op)
        results, first = [], 0
        for number, group in enumerate(groups):
            own = {x: values[x] for x in op.operands().values()}
            if len(groups) > 1:  # copies, since Vulkan's kernels cannot start at any offset
                for x, whole in own.items():
                    rows = node(
                        "view_2d", whole, x.width, group.tokens, 4 * x.width, first * 4 * x.width
                    )
                    own[x] = node("cont", rows)
            slots = node.input(("slots", number, height), I32, 1, group.runs * height)
            state = node.pin(node("get_rows", self._pool, slots), self._home)
            out, state = self._advance(own, state, group)
            state = node("reshape_3d", state, width, group.runs * height, 1)
            node.store(self._pool, state, slots, self._home)
            results.append(node("view_2d", out, op.out.width, group.tokens, 4 * op.out.width, 0))
            first += group.tokens
        return reduce(lambda above, below: node("concat", above, below, 1), results)

    def _advance(
        self, values: Mapping[ops.Value, Handle], state: Handle, group: Group
    ) -> tuple[Handle, Handle]:
        """A tensor that starts with the group's results, and the states after them."""
        match op := self._op:
            case ops.Convolve():
                return self._convolve(op, values[op.x], state, group)
            case ops.DeltaRule():
                return self._delta_rule(op, values, state, group)
        raise NotImplementedError(op)

    def _convolve(
        self, op: ops.Convolve, x: Handle, state: Handle, group: Group
    ) -> tuple[Handle, Handle]:
        node, (kept, width), (runs, length) = self._node, op.shape, group
        new = node("transpose", node("reshape_3d", x, width, length, runs))
        # [runs, width, kept + length]
        window = node("concat", node("reshape_3d", state, kept, width, runs), new, 0)
        summed = node.pin(node("ssm_conv", window, self._weights[op, "weight"]), self._home)
        row_bytes = 4 * (kept + length)
        last = node("view_3d", window, kept, width, runs, row_bytes, width * row_bytes, 4 * length)
        return node("silu", summed), node("cont", last)

    def _delta_rule(
        self, op: ops.DeltaRule, values: Mapping[ops.Value, Handle], state: Handle, group: Group
    ) -> tuple[Handle, Handle]:
        node, width, (runs, length) = self._node, op.head_width, group

        def heads(first: int, count: int) -> Handle:
            """[runs, length, count, head_width]"""
            strides = 4 * width, 4 * op.qkv.width, 4 * op.qkv.width * length
            sizes = width, count, length, runs
            return node("view_4d", values[op.qkv], *sizes, *strides, 4 * width * first)

        def unit(x: Handle) -> Handle:
            """ggml_l2_norm takes its epsilon as the least length, where ours is added."""
            return node("scale", node("rms_norm", x, ops.UNIT_EPSILON / width), width**-0.5)

        q, k = unit(heads(0, op.key_heads)), unit(heads(op.key_heads, op.key_heads))
        v = node("cont", heads(2 * op.key_heads, op.heads))
        steps = node("softplus", node("add", values[op.steps], self._weights[op, "step_bias"]))
        log_decays = node("mul", steps, self._weights[op, "rates"])
        strengths = node("sigmoid", values[op.strengths])
        gates = [node("reshape_4d", x, 1, op.heads, length, runs) for x in (log_decays, strengths)]
        # Rows of out.width: one for each token, and then the states.
        both = node.pin(_delta_net(node, op, runs, state, q, k, v, *gates), self._home)
        sizes = width**2, runs * op.heads
        return both, node("view_2d", both, *sizes, 4 * width**2, 4 * op.out.width * group.tokens)


def _delta_net(
    node: Nodes, op: ops.DeltaRule, runs: int, state: Handle, *operands: Handle
) -> Handle:
    """It scales by 1 / sqrt(head_width) itself. Only the last state is asked for."""
    width = op.head_width
    if node.ggml.delta_net_counts_states:
        state = node("reshape_4d", state, width, width, op.heads, runs)
    else:
        state = node("reshape_3d", state, width * width * op.heads, 1, runs)
    return node("gated_delta_net", *operands, state, 1)
