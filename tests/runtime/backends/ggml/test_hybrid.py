"""Recurrent states and shared caches, held against the numpy back end."""

from dataclasses import replace

import numpy as np
import pytest

from ggufsmith.errors import Error, notices
from ggufsmith.graph import Graph, ops
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.ggml import library
from ggufsmith.runtime.backends.ggml.limits import check_library, lacks_flash_kernel
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.ggml_nodes import devices_of
from support.graphs import EXPERTS, random_graph, random_tokens

TOLERANCE = 0.01  # of values around 1, through an F16 cache


def hybrid_graph(head_width=32):
    """On a GPU, 32 columns is the narrowest head that every kind has a delta rule for."""
    sizes = {"width": 32, "hidden": 32, "heads": 4, "kv_heads": (1, 2), "head_width": head_width}
    graph = random_graph(**sizes, chosen=EXPERTS, context=1300, long=1300, hybrid=True)
    return graph.selecting_outputs()


class Pair:
    """A back end, and the numpy one beside it."""

    def __init__(self, backend):
        self.both = self.backend, self.reference = backend, NumpyBackend(backend.graph)

    def step(self, *runs, outputs=None):
        count = sum(run[2] for run in runs)
        rows = np.array(range(count) if outputs is None else outputs, np.int32)
        batch = Batch(random_tokens(count, seed=count), [Run(*run) for run in runs], rows)
        for ours, exact in zip(*(each.step(batch) for each in self.both), strict=True):
            np.testing.assert_allclose(ours, exact, atol=TOLERANCE, err_msg=str(runs))


def assert_states_follow_their_sequences(backend):
    pair = Pair(backend)
    pair.step((0, 0, 20), outputs=[3, 4, 19])
    for each in pair.both:
        each.keep_snapshot(0, 20, branches=True)
    pair.step((-7, 0, 2), (0, 20, 2), (5, 0, 7), outputs=[])  # the pools grow
    pair.step((5, 7, 1), (0, 22, 1), (-7, 2, 1))
    pair.step((0, 20, 3), (5, 0, 3), outputs=[2, 2, 5])  # back to the snapshot, and to the start

    ours, exact = (each.read_cache(0, 23) for each in pair.both)
    for mine, theirs in zip(ours, exact, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=TOLERANCE)
    backend.write_cache(1, exact, 23)
    pair.reference.write_cache(1, ours, 23)
    for each in pair.both:
        each.release(0)
    pair.step((2, 0, 1), (1, 23, 1), (-7, 3, 1))
    assert backend._states._slots[2] == 0  # which the released sequence had


def test_states_follow_their_sequences(target):
    with target.open(hybrid_graph(), threads=1) as backend:
        assert_states_follow_their_sequences(backend)


def test_states_stay_on_the_gpu(gpu):
    with gpu.open(hybrid_graph()) as backend:
        assert_states_follow_their_sequences(backend)
        assert set(devices_of(backend)) == {backend.device.name}


def test_a_batch_runs_in_pieces_and_a_shared_ring_wraps(one_target):
    graph = hybrid_graph(head_width=8)
    with one_target.open(graph, threads=1) as backend:
        pair = Pair(backend)
        pair.step(*((i, 0, 1 + i % 3) for i in range(20)))  # too many lengths for one piece
        pair.step((1, 2, 4), (0, 1, 1100), (2, 3, 1), outputs=[1, 511, 512, 1024, 1103, 1104])


def test_a_shared_cache_is_read_for_all_rows(one_target):
    graph = hybrid_graph(head_width=8)
    owner, convolve = graph.attentions[0], graph.recurrences[0]
    shared = ops.SharedAttention(ops.Value(owner.q.width), owner.out, owner)
    first = graph.ops.index(convolve)
    graph = Graph((*graph.ops[:first], shared, *graph.ops[first:]), (shared.out, *graph.results))
    with one_target.open(graph, threads=1) as backend:
        Pair(backend).step((0, 0, 15), (1, 0, 2), outputs=[14])


def test_attention_runs_beside_a_cache_that_a_layer_on_the_cpu_shares(gpu):
    with gpu.open(hybrid_graph(), gpu_layers=1) as backend:
        pair = Pair(backend)
        pair.step((0, 0, 20), outputs=[3, 4, 19])
        pair.step((0, 20, 1))
        # A device that lacks flash attention has a softmax for it.
        assert devices_of(backend, "FLASH_ATTN_EXT", "SOFT_MAX")[-2:] == [
            backend.device.name,
            "CPU",
        ]
        assert devices_of(backend, "SSM_CONV", "GATED_DELTA_NET") == ["CPU", "CPU"]


def test_experts_are_scaled_and_an_input_is_split_on_the_gpu(gpu):
    whole = hybrid_graph()
    experts = next(op for op in whole.ops if isinstance(op, ops.Experts) and op.scales)
    wide = ops.Value(experts.x.width + EXPERTS)
    parts = ops.Columns(experts.x, wide, 0), ops.Columns(experts.scores, wide, experts.x.width)
    graph = Graph((ops.Input(wide), *parts, experts), (experts.out,))
    hidden = np.random.default_rng(0).standard_normal((3, wide.width), np.float32)
    with gpu.open(graph) as backend:
        steps = (x.step(Batch.whole([0] * 3, 0, hidden)) for x in (backend, NumpyBackend(graph)))
        np.testing.assert_allclose(*steps, atol=TOLERANCE)
        assert set(devices_of(backend)) == {backend.device.name}


def test_a_size_that_gpus_have_no_kernel_for_runs_on_the_cpu(gpu):
    """Even if the device claims it, as CUDA does."""
    layer = next(layer for layer in hybrid_graph(24).layers if layer.name == "blk.2")
    graph = layer.whole.cut([layer.whole.recurrences[-1].out], layer.start)
    hidden = np.random.default_rng(0).standard_normal((3, layer.start.width), np.float32)
    with notices() as said, gpu.open(graph) as backend, pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(backend.device), "supports", lambda device, node: True)
        reference = NumpyBackend(graph)
        for start in (0, 3):
            batch = Batch.whole([0] * 3, start, hidden)
            np.testing.assert_allclose(*(x.step(batch) for x in (backend, reference)), atol=1e-3)
        assert devices_of(backend, "GATED_DELTA_NET") == ["CPU"]
    assert ["no kernel for recurrent layers" in line for line in said] == [True]


def test_cuda_gets_flash_attention_of_wide_heads_only_in_fours():
    def lacks(head_width, heads):
        q, k = ops.Value(heads * head_width), ops.Value(head_width)
        return lacks_flash_kernel("cuda", ops.Attention(q, q, k, k, heads, 1, 1, None, None))

    assert [lacks(256, 2), lacks(512, 2), lacks(512, 8)] == [False, True, False]


def test_a_library_without_the_delta_rule_refuses_only_recurrent_graphs(one_target):
    ggml, graph = library.load_library(), hybrid_graph(8)
    for field, value, message in [
        ("version", "0.14.0", "recurrent layers on ggml 0.14.0; point GGUFSMITH_GGML"),
        ("lacking", ["gated_delta_net"], "which lacks ggml_gated_delta_net"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ggml, field, value)
            check_library(replace(graph, ops=tuple(graph.attentions)), ggml)
            with pytest.raises(Error, match=message):
                one_target.open(graph)
