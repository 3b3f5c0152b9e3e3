"""What a back end's ring must do, held against the numpy back end."""

import numpy as np

from ggufsmith.container import F16
from ggufsmith.graph.ops import REWIND
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.blocks import converted
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.graphs import EXPERTS, random_graph, random_tokens
from support.measures import mean_kl
from support.running import MOST_KL


def ring_graph():
    return random_graph(chosen=EXPERTS, context=4000, long=4000)


def assert_rings_work(backend, cache_type=F16):
    """`backend` runs `ring_graph()`."""
    reference = NumpyBackend(backend.graph, cache_type=cache_type)

    def step(*runs):
        tokens = random_tokens(count := sum(run[2] for run in runs), seed=count)
        batch = Batch(tokens, [Run(*run) for run in runs], np.arange(count, dtype=np.int32))
        assert mean_kl(reference.step(batch)[0], backend.step(batch)[0]) < MOST_KL, runs

    step((0, 0, 300), (1, 0, 7))
    step((0, 300, 400))
    step((0, 700, 1), (1, 7, 30))
    step((0, 701, 900))  # longer than the ring, which has wrapped
    step((0, 1601 - REWIND, 2))
    step((0, 1091, 200), (1, 37, 1))
    held = (each.read_cache(0, 1291) for each in (backend, reference))
    for op, *both in zip(backend.graph.attentions, *held, strict=True):
        ours, exact = (converted(op, kv, np.dtype(np.float32)) for kv in both)
        np.testing.assert_allclose(ours, exact, atol=0.02)
    for each in backend, reference:
        each.write_cache(1, reference.read_cache(0, 1291), 1291)
    step((1, 1200, 100), (0, 1291, 1))
    assert backend.resumes(0, 1200, 1201) and not backend.resumes(0, 600, 601)
