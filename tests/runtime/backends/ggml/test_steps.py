"""The contract of a back end, held against the numpy one on graphs that use every op."""

from dataclasses import replace

import numpy as np
import pytest

from ggufsmith.container.types import Q4_0
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.ggml import plan
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.graphs import EXPERTS, VOCABULARY, random_graph, random_tokens
from support.rings import assert_rings_work, ring_graph

TOLERANCE = 0.01  # of values around 1, through an F16 cache


def batch_of(*runs, outputs=None):
    runs = [Run(*run) for run in runs]
    tokens = sum(run.count for run in runs)
    rows = np.arange(tokens) if outputs is None else np.array(outputs)
    return Batch(random_tokens(tokens, seed=tokens), runs, rows.astype(np.int32))


def assert_same_step(backend, reference, batch):
    makers = {op.out: type(op).__name__ for op in backend.graph.ops}
    steps = backend.graph.results, backend.step(batch), reference.step(batch)
    for value, ours, exact in zip(*steps, strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, np.float32)
        np.testing.assert_allclose(ours, exact, atol=TOLERANCE, err_msg=f"from {makers[value]}")


def test_sequences_of_unequal_lengths_grow_rewind_and_end(target):
    """Among so many tokens, some router is near a tie, which a GPU's rounding would turn."""
    graph = random_graph(chosen=2 if target.device == "cpu" else EXPERTS).selecting_outputs()
    reference = NumpyBackend(graph)
    with target.open(graph) as backend:
        for batch in [
            batch_of((0, 0, 20), (-7, 0, 7), outputs=[3, 19, 26]),
            batch_of((-7, 7, 1), (0, 15, 1)),
            batch_of((2, 0, 300), (0, 16, 290), outputs=[]),  # more than one ggml graph takes
            batch_of((0, 306, 1), (2, 300, 2), (-7, 8, 30)),
            batch_of((3, 0, 250), (4, 0, 280), outputs=[0, 249, 511, 512, 529]),
            batch_of((4, 280, 1)),  # its window lies far into the cache
        ]:
            assert_same_step(backend, reference, batch)
        backend.release(0)
        backend.release(99)
        assert_same_step(backend, reference, batch_of((0, 0, 9), (2, 100, 60)))


def test_any_cut_runs_and_any_value_can_be_a_result(target):
    whole, batch = random_graph(hybrid=True), batch_of((0, 0, 9), (1, 0, 4), outputs=[2, 12])
    first, second, embedded = whole.taps["blk.0"], whole.taps["blk.1"], whole.ops[0].out
    recurrent = next(layer for layer in whole.layers if layer.name == "blk.2")
    widest = sum(x.width for x in recurrent.inputs)
    hidden = np.random.default_rng(0).normal(size=(widest, 13)).T  # F64, and not contiguous
    for graph in [
        whole.cut([op.out for op in whole.ops]),
        whole.cut([second, first, second], first),
        whole.cut([first], first),
        whole.cut([embedded]),
        whole.cut(whole.results, whole.taps["blk.4"]),
        recurrent.graph(),  # it has no attention, and hands several inputs on
        whole.cut([embedded]).selecting_outputs(),
        whole.cut([first, *whole.results]).selecting_outputs(),
    ]:
        with target.open(graph, threads=1) as backend:
            for outputs in (batch.outputs, batch.outputs[:0]):
                step = replace(batch, hidden=hidden, outputs=outputs)
                assert_same_step(backend, NumpyBackend(graph), step)


def test_tensors_need_no_mapping(target):
    def unmapped(op):
        for field in ("weight", "table"):
            if tensor := getattr(op, field, None):
                return replace(op, **{field: replace(tensor, mapped=None)})
        return op

    graph = random_graph(Q4_0, width=64, hidden=64, head_width=16)
    copied, batch = Graph(tuple(map(unmapped, graph.ops)), graph.results), batch_of((0, 0, 5))
    with target.open(graph) as one, target.open(copied) as other:
        np.testing.assert_array_equal(one.step(batch)[0], other.step(batch)[0])


def test_a_cache_is_read_and_written_around_other_sequences(target):
    graph = random_graph()
    reference = NumpyBackend(graph)
    with target.open(graph) as backend:
        for start in range(0, 12, 4):
            assert_same_step(backend, reference, batch_of((0, start, 4), (1, start, 4)))
        for ours, exact in zip(backend.read_cache(1, 10), reference.read_cache(1, 10), strict=True):
            assert ours.dtype == backend.cache_dtype
            np.testing.assert_allclose(ours, exact, atol=TOLERANCE)
        for each in (backend, reference):
            each.write_cache(0, reference.read_cache(1, 11), 11)
            each.write_cache(5, reference.read_cache(1, 0), 0)
        assert_same_step(backend, reference, batch_of((0, 11, 2), (1, 12, 1), (5, 0, 1)))
        assert [kv.shape[1] for kv in backend.read_cache(9, 0)] == [0, 0]


def test_a_cache_on_the_gpu_keeps_its_contents_as_it_grows(gpu):
    graph, random = random_graph(head_width=32, hybrid=True), np.random.default_rng(0)
    contents = [random.normal(size=(2, 200, op.k.width)) for op in graph.attentions]
    contents += [random.normal(size=op.shape) for op in graph.recurrences]
    with gpu.open(graph) as backend:
        for sequence in range(3):
            backend.write_cache(sequence, [kv + sequence for kv in contents], 200)
        for sequence in range(3):
            for held, kv in zip(backend.read_cache(sequence, 200), contents, strict=True):
                np.testing.assert_array_equal(held, (kv + sequence).astype(held.dtype))


def test_a_window_keeps_a_ring(target):
    with target.open(ring_graph()) as backend:
        assert_rings_work(backend)
        ring, whole = (len(pool._free) for pool in backend._cache.pools.values())
        assert ring <= 1280 and whole > 2500  # for two sequences


def test_decoding_builds_no_graph(one_target):
    built = []

    class Counted(plan.Plan):
        def __init__(self, program, shape, streams):
            built.append(shape.tokens)
            super().__init__(program, shape, streams)

    with pytest.MonkeyPatch.context() as patch, one_target.open(random_graph()) as backend:
        patch.setattr(plan, "Plan", Counted)
        for sequence in range(3):
            backend.step(batch_of((sequence, 0, 20)))
            for position in range(20, 60):
                backend.step(batch_of((sequence, position, 1)))
    assert built == [20, 1]


def test_a_bad_batch_is_refused_and_harms_nothing(one_target):
    graph, good = random_graph().selecting_outputs(), batch_of((0, 0, 3))
    with one_target.open(graph) as backend:
        for batch, message in [
            (replace(good, tokens=np.array([1, VOCABULARY, 1], np.int32)), "token 101 is outside"),
            (replace(good, tokens=np.array([1, -1, 1], np.int32)), "token -1 is outside"),
            (batch_of((0, 0, 401)), "position 400 is outside"),
            (batch_of((0, 0, 3), outputs=[3]), "a row that it does not have"),
            (batch_of((0, 0, 3), outputs=[2, 1]), "ascending"),
            (replace(good, runs=[Run(0, 0, 2)]), "do not add up"),
            (batch_of((0, 0, 1), (0, 1, 1)), "two runs"),
            (batch_of((0, 4, 1)), "from position 4"),
        ]:
            with pytest.raises(Error, match=message):
                backend.step(batch)
        with pytest.raises(Error, match="another model"):
            backend.write_cache(0, [np.zeros((2, 4, 16)), np.zeros((2, 4, 16))], 4)
        assert_same_step(backend, NumpyBackend(graph), good)
    backend.close()
    with pytest.raises(Error, match="closed"):
        backend.step(good)


def test_a_graph_that_ggml_would_abort_on_is_refused(one_target):
    graph = random_graph(head_width=6)

    def changed(kind, change):
        first = next(op for op in graph.ops if isinstance(op, kind))
        return replace(graph, ops=tuple(change(op) if op is first else op for op in graph.ops))

    def retyped(op):
        integers = replace(op.weight.type, name="I32", id=26)
        return replace(op, weight=replace(op.weight, type=integers))

    for bad, message in [
        (changed(ops.Linear, retyped), r"multiply blk\.0\.q\.weight, which has the type I32"),
        (changed(ops.Norm, lambda op: replace(op, epsilon=-1.0)), "epsilon of -1"),
        (changed(ops.Rope, lambda op: replace(op, head_width=9)), "heads of width 9"),
        (changed(ops.Softcap, lambda op: replace(op, cap=0.0)), "cap values at 0"),
        (changed(ops.Attention, lambda op: replace(op, kv_heads=4)), "do not fit"),
    ]:
        with pytest.raises(Error, match=message):
            one_target.open(bad)
