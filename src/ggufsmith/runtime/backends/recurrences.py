"""The recurrences, token by token in numpy, and the forms that their states take.

A back end may put the delta rule's updates off until a chunk of positions is full. Its state then
has the chunk's tokens so far after each head's S: for each, its key, its update and its decay.
Keeping them as they are lets a saved or copied sequence go on with the very same bits.
"""

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.graph import ops
from ggufsmith.quant.codec import floats

CHUNK = 16  # positions; a chunk starts at a multiple of this


def convolve(op: ops.Convolve, state: Floats, x: Floats) -> tuple[Floats, Floats]:
    """The result, and the state after it."""
    rows, taps = np.concatenate([state, x]), floats(op.weight).T
    summed = np.sum([tap * rows[i : i + len(x)] for i, tap in enumerate(taps)], 0)
    return summed * sigmoid(summed), rows[len(x) :].copy()


def delta_rule(
    op: ops.DeltaRule, state: Floats, qkv: Floats, steps: Floats, strengths: Floats
) -> tuple[Floats, Floats]:
    """The result, and the state after it."""
    width = op.head_width
    q, k, v = np.split(qkv.reshape(len(qkv), -1, width), [op.key_heads, 2 * op.key_heads], 1)
    q, k = (np.tile(_unit(x), (op.heads // op.key_heads, 1)) for x in (q, k))
    decays = np.exp(floats(op.rates) * np.logaddexp(0, steps + floats(op.step_bias)))
    memory, out = state.reshape(op.heads, width, width), np.empty_like(v)
    for t in range(len(qkv)):
        memory = memory * decays[t, :, None, None]
        update = sigmoid(strengths[t, :, None, None]) * (v[t, :, None] - k[t, :, None] @ memory)
        memory += k[t, :, :, None] * update
        out[t] = (q[t, :, None] @ memory)[:, 0] * width**-0.5
    return out.reshape(len(qkv), -1), memory.reshape(op.shape)


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))  # which cannot overflow


def state_fits(op: ops.Recurrence, shape: tuple[int, ...], length: int) -> bool:
    """Whether a state after `length` positions can have this shape."""
    rows, columns = op.shape
    pending = length % CHUNK * (2 * op.head_width + 1) if isinstance(op, ops.DeltaRule) else 0
    return shape in (op.shape, (rows, columns + pending))


def settled(op: ops.Recurrence, state: Floats) -> Floats:
    """A copy of the shape `op.shape`, with any pending tokens folded in."""
    if not isinstance(op, ops.DeltaRule):
        return state.copy()
    width = op.head_width
    memory = state[:, : width**2].reshape(op.heads, width, width).copy()
    for first in range(width**2, state.shape[1], 2 * width + 1):
        key, update, decay = np.split(state[:, first:][:, : 2 * width + 1], [width, 2 * width], 1)
        memory = memory * decay[:, None] + key[:, :, None] * update[:, None]
    return memory.reshape(op.shape)


def _unit(x: Floats) -> Floats:
    return np.asarray(x / np.sqrt(np.square(x).sum(-1, keepdims=True) + ops.UNIT_EPSILON))
