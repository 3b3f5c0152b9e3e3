"""Whole graphs, against the numpy back end and against other ways to batch the same tokens."""

from dataclasses import replace

import numpy as np
import pytest

from ggufsmith import machine
from ggufsmith.container.types import BF16, F16, Q4_K, Q8_0
from ggufsmith.container.weights import Tensor
from ggufsmith.graph import Tracer, ops
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.runtime.backends.cpu.matrices import load_matrices
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.graphs import random_graph, random_tokens
from support.rings import assert_rings_work, ring_graph

CACHE_ROUNDING = 2e-3  # of a value's typical size: keys and values are F16, and numpy's are not
K_WIDTHS = {"width": 256, "head_width": 64, "heads": 4, "kv_heads": (1, 2), "hidden": 256}


def assert_like_numpy(graph, batch, tolerance=CACHE_ROUNDING):
    ours, expected = CpuBackend(graph).step(batch), NumpyBackend(graph).step(batch)
    for result, reference in zip(ours, expected, strict=True):
        assert result.shape == reference.shape
        assert np.abs(result - reference).max(initial=0) <= tolerance * np.abs(reference).max(
            initial=0
        )


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"type": F16, "head_width": 80, "heads": 14, "kv_heads": (1, 7)},
        {"type": BF16, "width": 33, "head_width": 256, "heads": 2, "kv_heads": (2, 1)},
        {"width": 7, "head_width": 6, "hidden": 1},
    ],
)
def test_any_widths(isa, shape):
    assert_like_numpy(random_graph(**shape, hybrid=True), Batch.whole(random_tokens(70)))


def test_quantized_weights(isa):
    assert_like_numpy(random_graph(Q4_K, **K_WIDTHS), Batch.whole(random_tokens(40)), 0.05)


def test_each_op_alone_to_float32_precision(isa):
    graph, batch = random_graph(hybrid=True), Batch.whole(random_tokens(37))
    values = [op.out for op in graph.ops]
    ours = dict(zip(values, CpuBackend(graph.cut(values)).step(batch), strict=True))
    reference = NumpyBackend(graph)
    for op in graph.ops:
        given = dict(ours)
        if isinstance(op, ops.Attention):
            given |= {x: ours[x].astype(np.float16).astype(np.float32) for x in (op.k, op.v)}
        np.testing.assert_allclose(ours[op.out], reference._execute(op, given, batch), 1e-5, 1e-5)


def test_one_layer_from_hidden_states():
    graph = random_graph()
    start, end = graph.taps["blk.0"], graph.taps["blk.1"]
    hidden = np.random.default_rng(0).normal(size=(20, 200)).astype(np.float32)[:, ::2]
    assert_like_numpy(graph.cut([end, start, end], start), Batch.whole(np.zeros(20), hidden=hidden))


@pytest.mark.parametrize("outputs", [[], [0], [3, 4, 29], [17, 18, 19, 20, 22], [29, 2, 2]])
@pytest.mark.parametrize("shape", [{"kv_heads": (2,)}, {}, {"hybrid": True}])
def test_only_some_rows(outputs, shape):
    graph, runs = random_graph(**shape), [Run(0, 0, 19), Run(1, 0, 5), Run(2, 0, 6)]
    whole = replace(Batch.whole(random_tokens(30)), runs=runs)
    some = replace(whole, outputs=np.array(outputs, np.int32))
    (selected,) = CpuBackend(graph.selecting_outputs()).step(some)
    np.testing.assert_array_equal(selected, CpuBackend(graph).step(whole)[0][outputs])


@pytest.mark.parametrize(
    ("shape", "cache"),
    [
        ({}, F16),
        ({"type": Q8_0, **K_WIDTHS}, F16),
        ({"type": Q4_K, **K_WIDTHS}, F16),
        ({"head_width": 40}, Q8_0),
        ({"type": Q4_K, **K_WIDTHS}, Q8_0),
    ],
)
def test_neither_threads_nor_batching_change_a_bit(isa, shape, cache):
    graph = random_graph(**shape, hybrid=True)
    texts = [random_tokens(count, seed=count) for count in (150, 45, 9)]
    alone = [CpuBackend(graph, 1, cache).step(Batch.whole(text))[0] for text in texts]
    backend = CpuBackend(graph.selecting_outputs(), 5, cache)
    random, done = np.random.default_rng(0), [0, 0, 0]
    while any(done[i] < len(text) for i, text in enumerate(texts)):
        counts = [
            min(len(text) - done[i], random.choice([0, 1, 1, 2, 30]))
            for i, text in enumerate(texts)
        ]
        if runs := [Run(i, done[i], int(count)) for i, count in enumerate(counts) if count]:
            tokens, expected = (
                np.concatenate([rows[i][start : start + count] for i, start, count in runs])
                for rows in (texts, alone)
            )
            (logits,) = backend.step(Batch(tokens, runs, np.arange(len(tokens), dtype=np.int32)))
            np.testing.assert_array_equal(logits, expected)
            done = [int(sum(pair)) for pair in zip(done, counts, strict=True)]


def test_shared_attention_on_all_rows(isa):
    graph, batch = random_graph(hybrid=True), Batch.whole(random_tokens(30))
    *_, owner, _, last = graph.attentions
    shared = ops.SharedAttention(last.out, last.q, owner)
    backend = CpuBackend(
        replace(graph, ops=tuple(shared if op is last else op for op in graph.ops))
    )
    np.testing.assert_array_equal(backend.step(batch)[0], CpuBackend(graph).step(batch)[0])


@pytest.mark.parametrize("cache", [F16, Q8_0])
def test_rewinding_forgets(isa, cache):
    graph, text = random_graph(), random_tokens(60)
    backend = CpuBackend(graph, cache_type=cache)
    backend.step(Batch.whole(np.concatenate([text[:20], random_tokens(70, seed=1)])))
    (again,) = backend.step(Batch.whole(text[20:], start=20))
    (whole,) = CpuBackend(graph, cache_type=cache).step(Batch.whole(text))
    np.testing.assert_array_equal(again, whole[20:])


@pytest.mark.parametrize("length", [0, 1, 45])
def test_a_cache_is_read_and_written_in_the_common_layout(isa, length):
    graph, text = random_graph(head_width=40), random_tokens(50)
    ours, reference, restored = CpuBackend(graph), NumpyBackend(graph), CpuBackend(graph)
    (logits,) = ours.step(Batch.whole(text))
    reference.step(Batch.whole(text))
    saved = ours.read_cache(0, length)
    for layer, expected in zip(saved, reference.read_cache(0, length), strict=True):
        assert layer.dtype == np.float16
        np.testing.assert_allclose(layer, expected, atol=0.01)
    restored.write_cache(0, [layer.astype(np.float64) for layer in saved], length)
    np.testing.assert_array_equal(
        restored.step(Batch.whole(text[length:], length))[0], logits[length:]
    )


def test_a_window_keeps_a_ring(isa):
    backend = CpuBackend(ring_graph())
    assert_rings_work(backend)
    ring, whole = backend._caches[0].places[:, 1]
    assert ring <= 1024 and whole > 1600


def test_where_memory_is_short_the_experts_stay_in_the_file(monkeypatch, caplog):
    graph, batch = random_graph(Q4_K, **K_WIDTHS), Batch.whole(random_tokens(40))
    packed = CpuBackend(graph)
    all_bytes = sum(matrix.nbytes for matrix in graph.matrices())
    monkeypatch.setattr(machine, "available_memory", lambda: all_bytes)
    for tensor, matrix in load_matrices(graph.matrices(), packed.kernels, 1).items():
        assert matrix.packed == (len(tensor.shape) == 2)
    np.testing.assert_array_equal(CpuBackend(graph).step(batch)[0], packed.step(batch)[0])
    assert "runs from its file" in caplog.text


def test_decoding_reads_only_the_chosen_experts():
    """The others are NaN, which would spread."""
    stack = np.full((4, 32, 32), np.nan, np.float32)
    stack[[1, 3]] = np.random.default_rng(0).normal(size=(2, 32, 32))
    tensors = {f"ffn_{x}_exps.weight": Tensor.of(x, stack) for x in ("gate", "up", "down")}
    tensors["router.weight"] = Tensor.of("router", np.outer([0, 1, -1, 2], np.full(32, 0.01)))
    tensors["token_embd.weight"] = Tensor.of("token_embd", np.ones((1, 32)))
    g = Tracer(tensors)
    x = g.embed("token_embd")
    graph = g.finish(g.experts(x, g.linear(x, "router"), 2, "silu", True))
    assert_like_numpy(graph, Batch.whole([0]), 1e-5)
