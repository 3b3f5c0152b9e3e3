"""The probe that starts the backward pass, and the gradients that go from layer to layer."""

import numpy as np

from ggufsmith.calibrate.curvature import Curvature
from ggufsmith.calibrate.gradients import Backward
from ggufsmith.calibrate.hardware import Hardware
from ggufsmith.calibrate.saved import SavedWork
from ggufsmith.calibrate.sweep import Sweep, _probe, scratch_bytes
from ggufsmith.container import F32
from ggufsmith.runtime.backends import Placement
from ggufsmith.runtime.backends.numpy import NumpyBackend
from ggufsmith.runtime.layerwise import batches
from support.graphs import random_graph, random_tokens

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


def test_a_layer_at_a_time_gives_the_whole_graphs_gradients(tmp_path, monkeypatch):
    """Its last layers read the embedding, and the keys and values of its first."""
    whole, chunks = random_graph(hybrid=True), random_tokens(40).reshape(2, -1)
    found, expected = {}, {}

    def record(curvature, x, gradient, *_):
        found.setdefault(curvature.tensor, []).append(gradient)

    monkeypatch.setattr(Curvature, "add_product", record)
    monkeypatch.setattr("ggufsmith.calibrate.sweep._probe", lambda logits, _: np.sin(logits))
    monkeypatch.setattr("ggufsmith.calibrate.sweep.BF16", F32)  # so that the two agree closely
    means = Hardware(Placement("numpy")), SavedWork(tmp_path, "key")
    sweep = Sweep("", whole.layers, chunks, 1, *means, lambda _: None)
    sweep.up()
    held = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert held < scratch_bytes(whole.layers, chunks.size)
    list(sweep.down("pass", len(chunks)))

    graph, ((_, batch),) = whole.cut([op.out for op in whole.ops]), batches(chunks)
    values = dict(zip(graph.results, NumpyBackend(graph).step(batch), strict=True))
    ends = {logits: np.sin(values[logits]) for logits in whole.results}
    backward = Backward(graph, lambda use: expected.update({use.tensor: use.gradient}))
    list(backward.run(values, ends, batch))
    for matrix in (matrix for matrix in whole.matrices() if len(matrix.shape) == 2):
        error = np.concatenate(found[matrix]) - expected[matrix]
        assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(expected[matrix]), matrix.name
