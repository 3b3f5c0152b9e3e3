"""The chunked delta rule's gradients, against torch's of the plain rule in float64."""

import numpy as np

from ggufsmith.calibrate.recurrent_gradients import delta_rule_gradients
from ggufsmith.container import Tensor
from ggufsmith.graph import Value, ops

TOKENS, WIDTH, HEADS, KEY_HEADS = 100, 128, 4, 2
RATES = [-1e-4, -0.05, -2, -40]  # from a head that forgets nothing to one that forgets at once


def plain_rule(qkv, steps, strengths):
    import torch

    q, k, v = qkv.reshape(TOKENS, -1, WIDTH).split([KEY_HEADS, KEY_HEADS, HEADS], 1)
    q, k = (x / (x.square().sum(-1, keepdim=True) + ops.UNIT_EPSILON).sqrt() for x in (q, k))
    q, k = (x.repeat(1, HEADS // KEY_HEADS, 1)[:, :, None] for x in (q, k))
    decays = (torch.tensor(RATES) * torch.nn.functional.softplus(steps + 0.5)).exp()
    state, results = torch.zeros(HEADS, WIDTH, WIDTH).double(), []
    for t in range(TOKENS):
        state = state * decays[t, :, None, None]
        update = strengths[t, :, None, None].sigmoid() * (v[t, :, None] - k[t] @ state)
        state = state + k[t].mT @ update
        results.append((q[t] @ state).flatten() / WIDTH**0.5)
    return torch.stack(results)


def test_every_heads_gradients_are_torchs_however_fast_it_forgets():
    import torch

    random = np.random.default_rng(0)
    widths = (2 * KEY_HEADS + HEADS) * WIDTH, HEADS, HEADS, HEADS * WIDTH
    *operands, g = (2 * random.standard_normal((TOKENS, n), np.float32) for n in widths)
    operands[0] += 4  # so that the keys are much alike, as a trained model's are
    vectors = Tensor.of("rates", np.array(RATES)), Tensor.of("bias", np.full(HEADS, 0.5))
    op = ops.DeltaRule(Value(widths[3]), *map(Value, widths[:3]), *vectors, KEY_HEADS)

    exact = [torch.tensor(x).double().requires_grad_() for x in operands]
    (plain_rule(*exact) * torch.tensor(g)).sum().backward()
    for ours, x in zip(delta_rule_gradients(op, *operands, g), exact, strict=True):
        assert ours.dtype == np.float32
        errors, sizes = (np.linalg.norm(y, axis=0) for y in (ours - x.grad.numpy(), x.grad))
        assert (errors < 1e-5 * sizes).all()
