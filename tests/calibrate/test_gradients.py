"""The backward pass, against torch's on transformers' own models, and against differences."""

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.calibrate.gradients import Backward
from ggufsmith.checkpoint.sources import open_weights
from ggufsmith.graph.ops import Embed
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.base import Batch
from ggufsmith.runtime.backends.numpy import NumpyBackend
from ggufsmith.runtime.layerwise import batches
from support import tiny as tiny_models
from support.graphs import random_graph, random_tokens
from support.tiny import IDS, tiny


def torch_gradient(model, chunks, probe):
    """Of the sum of probe * logits, with respect to each token's embedding."""
    import torch

    looked_up = []

    def keep(module, inputs, output):
        output.retain_grad()
        looked_up.append(output)

    hook = model.get_input_embeddings().register_forward_hook(keep)
    try:
        logits = model(torch.tensor(chunks).long()).logits
    finally:
        hook.remove()
    (logits.flatten(0, 1) * torch.tensor(probe)).sum().backward()
    model.zero_grad()
    return looked_up[0].grad.flatten(0, 1).numpy()


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_gradient_of_the_embeddings_is_torchs(name, monkeypatch):
    monkeypatch.setattr("ggufsmith.calibrate.gradients._QUERIES_AT_ONCE", 10)
    whole = arch.trace(open_weights(tiny(name).folder))
    graph = whole.cut([op.out for op in whole.ops])
    chunks = np.array(IDS, np.int32).reshape(2, -1)
    ((_, batch),) = batches(chunks)
    with open_backend(graph, Placement("numpy")) as backend:
        values = dict(zip(graph.results, backend.step(batch), strict=True))
    probe = np.random.default_rng(0).standard_normal(values[whole.results[0]].shape, np.float32)
    ends = {whole.results[0]: probe}
    gradients = {op.out: own for op, own in Backward(graph).run(values, ends, batch)}

    (lookup,) = (
        op for op in graph.ops if isinstance(op, Embed) and op.table.name == "token_embd.weight"
    )
    ours, expected = gradients[lookup.out], torch_gradient(tiny(name).model, chunks, probe)
    if hasattr(tiny(name).model.get_input_embeddings(), "embed_scale"):  # as Gemma's may
        expected = expected * lookup.out.width**0.5
    assert np.linalg.norm(ours - expected) < 2e-5 * np.linalg.norm(expected)


def test_each_ops_gradient_is_the_slope_of_its_value(monkeypatch):
    monkeypatch.setattr("ggufsmith.calibrate.recurrent_gradients._CHUNK_TOKENS", 6)
    whole, batch, rng = (
        random_graph(long=9, hybrid=True),
        Batch.whole(random_tokens(20)),
        np.random.default_rng(0),
    )
    graph = whole.cut([op.out for op in whole.ops])
    backend = NumpyBackend(graph)
    values = dict(zip(graph.results, backend.step(batch), strict=True))
    exact = {x: value.astype(np.float64) for x, value in values.items()}
    for op in graph.ops:
        probe = rng.standard_normal(values[op.out].shape, np.float32)
        gradients = Backward(graph)._differentiate(op, values, probe, batch)
        for x, gradient in zip(op.operands().values(), gradients, strict=True):
            step = 1e-7 * rng.standard_normal(gradient.shape)
            above, below = (
                backend._execute(op, exact | {x: exact[x] + s}, batch) for s in (step, -step)
            )
            slope, size = np.vdot(probe, above - below) / 2, np.linalg.norm(gradient * step)
            assert abs(np.vdot(gradient, step) - slope) < 1e-4 * size, op
