"""The probe that starts the backward pass, against torch's Hessian of the KL divergence."""

import numpy as np

from ggufsmith.calibrate.sweep import _probe

DRAWS = 200_000


def test_the_probes_covariance_is_the_hessian_of_the_divergence():
    import torch

    logits = torch.tensor([2.0, 1.0, 0.5, 0.0, -1.0, -4.0]) + 100

    def divergence(moved):
        return torch.nn.functional.kl_div(moved.log_softmax(0), logits.softmax(0), reduction="sum")

    hessian = torch.autograd.functional.hessian(divergence, logits).numpy()
    probes = _probe(np.tile(logits.numpy(), (DRAWS, 1)), np.random.default_rng(0))
    # In units of each logit's deviation, so that an unlikely token counts as much as any.
    units = np.sqrt(np.diag(hessian))
    scaled = probes.astype(np.float64) / units
    noise = 4 / DRAWS**0.5
    np.testing.assert_allclose(scaled.mean(0), 0, atol=noise)
    np.testing.assert_allclose(
        scaled.T @ scaled / DRAWS, hessian / np.outer(units, units), 0, noise
    )
