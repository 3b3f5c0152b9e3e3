"""The recurrences run backwards, over one sequence that starts at position 0.

The delta rule is taken a chunk of tokens at a time, so that it is all matrix products and a state
is kept only for each chunk. Let D[t, s] be the decay from token s to token t, `kept` that from the
chunk's start to each token, and `left` that from each token to its end. From the state S before
the chunk, its updates U, its results and the state after it are

    U = strength * (V - kept * K S - (D * K K', below the diagonal) U)
    out = kept * Q S + (D * Q K') U
    S = kept[-1] * S + (left * K)' U
"""

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.graph import ops
from ggufsmith.quant.codec import floats
from ggufsmith.runtime.backends.recurrences import sigmoid

_CHUNK_TOKENS = 32
# A stronger decay leaves nothing worth counting, and its products would be subnormal.
_LEAST_LOG_DECAY = -25


def convolve_gradients(op: ops.Convolve, x: Floats, g: Floats) -> list[Floats]:
    taps, tokens = np.ascontiguousarray(floats(op.weight).T), len(x)

    def convolved(rows: Floats, taps: Floats) -> Floats:
        total = taps[0] * rows[:tokens]
        for i in range(1, op.taps):
            total += taps[i] * rows[i : i + tokens]
        return np.asarray(total)

    summed = convolved(np.pad(x, [(op.taps - 1, 0), (0, 0)]), taps)
    gate = sigmoid(summed)
    for_sum = g * gate * (1 + summed * (1 - gate))
    return [convolved(np.pad(for_sum, [(0, op.taps - 1), (0, 0)]), taps[::-1])]


def delta_rule_gradients(
    op: ops.DeltaRule, qkv: Floats, steps: Floats, strengths: Floats, g: Floats
) -> list[Floats]:
    """From the operands and the result's gradient, the operands' gradients."""
    tokens, width, keys = len(qkv), op.head_width, op.key_heads

    def by_head(x: Floats, columns: int) -> Floats:
        """[heads of each key head or 1, key heads, tokens, columns]"""
        return x.reshape(tokens, -1, keys, columns).transpose(1, 2, 0, 3)

    def by_token(x: Floats) -> Floats:
        return x.transpose(2, 0, 1, 3).reshape(tokens, -1)

    qk, v = np.split(by_head(qkv, width), [2])
    lengths = np.sqrt(np.vecdot(qk, qk)[..., None] + ops.UNIT_EPSILON)
    qk, rates, steps = qk / lengths, floats(op.rates), steps + floats(op.step_bias)
    log_decays, strengths = rates * np.logaddexp(0, steps), sigmoid(strengths)
    operands = qk[:1], qk[1:], v, by_head(log_decays, 1), by_head(strengths, 1)
    for_q, for_k, for_v, for_logs, for_strengths = _through_chunks(
        operands, by_head(g * width**-0.5, width)
    )
    for_qk = np.stack([for_q.sum(0), for_k.sum(0)])
    for_qk = (for_qk - qk * np.vecdot(qk, for_qk)[..., None]) / lengths
    return [
        by_token(np.concatenate([for_qk, for_v])),
        by_token(for_logs) * rates * sigmoid(steps),
        by_token(for_strengths) * strengths * (1 - strengths),
    ]


def _through_chunks(operands: tuple[Floats, ...], g: Floats) -> list[Floats]:
    spans = [np.s_[:, :, i : i + _CHUNK_TOKENS] for i in range(0, g.shape[2], _CHUNK_TOKENS)]
    state = for_state = np.zeros((*g.shape[:2], g.shape[3], g.shape[3]), np.float32)
    chunks = []
    for span in spans:
        chunks.append(_DeltaChunk(state, *(x[span] for x in operands)))
        state = chunks[-1].state_after()
    gradients = [np.empty((*g.shape[:3], x.shape[3]), np.float32) for x in operands]
    for span in reversed(spans):
        for_state, *parts = chunks.pop().backward(g[span], for_state)
        for whole, part in zip(gradients, parts, strict=True):
            whole[span] = part
    return gradients


class _DeltaChunk:
    """Of all heads at once: each array's last two axes are one head's matrix or column."""

    def __init__(
        self, state: Floats, q: Floats, k: Floats, v: Floats, logs: Floats, strengths: Floats
    ) -> None:
        self.state, self.q, self.k, self.strengths = state, q, k, strengths
        sums = np.cumsum(logs, -2, np.float64)  # which grow far larger than their differences
        self.kept, self.decays = _decay(sums), np.tril(_decay(sums - sums.mT))
        self.left = self.decays[..., -1, :, None]
        overlaps = np.tril(k @ k.mT, -1)
        self.overlaps = self.decays * overlaps
        # D[t, s] is kept[t] / kept[s], so it passes through the inverse.
        identity = np.eye(k.shape[-2], dtype=np.float32)
        self.inverse = self.decays * np.linalg.inv(identity + strengths * overlaps)
        unexplained = v - self.kept * (k @ state)
        self.updates = self.inverse @ (strengths * unexplained)
        self.errors = unexplained - self.overlaps @ self.updates  # the updates at full strength

    def state_after(self) -> Floats:
        state: Floats = (self.left * self.k).mT @ self.updates
        state += self.kept[..., -1:, :] * self.state
        return state

    def backward(self, g: Floats, for_after: Floats) -> list[Floats]:
        """From the gradients of the results and of the state after, those of the arguments."""
        q, k, kept, left, updates = self.q, self.k, self.kept, self.left, self.updates
        scores = self.decays * (q @ k.mT)
        for_updates = self.inverse.mT @ (scores.mT @ g + left * (k @ for_after))
        for_v = self.strengths * for_updates
        for_scores, for_overlaps = g @ updates.mT, -np.tril(for_v @ updates.mT, -1)
        # What q and k get as they read the state before, and k as it writes the state after.
        q_reads, k_reads = kept * (g @ self.state.mT), -kept * (for_v @ self.state.mT)
        k_writes = left * (updates @ for_after.mT)
        for_qk, for_kk = self.decays * for_scores, self.decays * for_overlaps
        for_q = q_reads + for_qk @ k
        for_k = k_reads + k_writes + for_qk.mT @ q + (for_kk + for_kk.mT) @ k
        for_state = (kept * q).mT @ g - (kept * k).mT @ for_v
        for_state += kept[..., -1:, :] * for_after

        # A token's decay acts on each path from a write before it to a read from it on. Summing
        # just those leaves nothing to cancel, however strong the decay is.
        paths = for_scores * scores + for_overlaps * self.overlaps  # [read, write]
        paths[..., -1, :] += np.vecdot(k, k_writes)
        from_state = np.vecdot(q, q_reads) + np.vecdot(k, k_reads)
        from_state[..., -1] += kept[..., -1, 0] * np.vecdot(self.state, for_after).sum(-1)
        earlier = np.cumsum(np.concatenate([from_state[..., None], paths[..., :-1]], -1), -1)
        for_logs = np.tril(earlier).sum(-2)[..., None]
        for_strengths = np.vecdot(for_updates, self.errors)[..., None]
        return [for_state, for_q, for_k, for_v, for_logs, for_strengths]


def _decay(logs: np.ndarray) -> Floats:
    decays = np.exp(np.clip(logs, _LEAST_LOG_DECAY, 0).astype(np.float32))
    return np.where(logs < _LEAST_LOG_DECAY, np.float32(0), decays)
