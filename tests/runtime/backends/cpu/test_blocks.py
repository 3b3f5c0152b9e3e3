"""The q8_0 cache: what the kernels store and attend to, against numpy and against themselves."""

from itertools import pairwise

import numpy as np
import pytest

from ggufsmith.container.types import Q8_0
from ggufsmith.runtime.backends.base import Batch
from ggufsmith.runtime.backends.blocks import from_blocks, to_blocks
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.graphs import attention_graph, random_graph, random_tokens
from support.rings import assert_rings_work, ring_graph

WORD_ROUNDING = 2**-13  # queries and shares have 15 bits and a sign, and their errors add up


def quantized(graph, threads=None):
    return CpuBackend(graph, threads, Q8_0)


@pytest.mark.parametrize(
    "shape",
    [
        {"head_width": 6},
        {"head_width": 64, "heads": 6, "kv_heads": (2, 6)},
        {"head_width": 80, "heads": 14, "kv_heads": (1, 7)},
        {"head_width": 256, "heads": 2, "kv_heads": (2, 1)},
    ],
)
def test_it_stores_numpys_blocks_and_attends_to_them_to_16_bits(isa, shape):
    graph, batch = random_graph(**shape, hybrid=True), Batch.whole(random_tokens(70))
    values = [op.out for op in graph.ops]
    backend = quantized(graph.cut(values))
    ours = dict(zip(values, backend.step(batch), strict=True))
    for op, blocks in zip(graph.attentions, backend.read_cache(0, 70), strict=False):
        expected = to_blocks(op, np.stack([ours[op.k], ours[op.v]]))
        # Sums in another order may round a value that lies halfway to the other side.
        for field, bits in ("codes", np.int8), ("scale", np.int16):
            apart = np.abs(blocks[field].view(bits) - expected[field].view(bits).astype(int))
            assert apart.max() <= 1 and apart.mean() < 0.01
        held = ours | dict(zip((op.k, op.v), from_blocks(op, blocks), strict=True))
        exact = NumpyBackend(graph)._execute(op, held, batch)
        assert np.abs(ours[op.out] - exact).max() <= WORD_ROUNDING * np.abs(exact).max()


@pytest.mark.parametrize("length", [0, 1, 45])
def test_a_copy_goes_on_to_the_same_bits(isa, length):
    graph, text = random_graph(head_width=40), random_tokens(50)
    ours, restored = quantized(graph), quantized(graph)
    (logits,) = ours.step(Batch.whole(text))
    restored.write_cache(0, ours.read_cache(0, length), length)
    np.testing.assert_array_equal(
        restored.step(Batch.whole(text[length:], length))[0], logits[length:]
    )


def test_a_ring_wraps_and_grows(isa):
    assert_rings_work(quantized(ring_graph()), Q8_0)


def test_a_ring_that_has_wrapped_gives_the_bits_of_one_long_step():
    graph, text = ring_graph(), random_tokens(1500)
    backend, cuts = quantized(graph), [0, 100, 101, 500, 700, 705, 1400, 1500]
    pieces = [backend.step(Batch.whole(text[a:b], a))[0] for a, b in pairwise(cuts)]
    (whole,) = quantized(graph).step(Batch.whole(text))
    np.testing.assert_array_equal(np.concatenate(pieces), whole)


def test_the_budget_counts_what_is_allocated():
    graph = random_graph(head_width=80)
    backend = quantized(graph)
    backend.step(Batch.whole(random_tokens(128)))
    allocated = sum(layer._data.nbytes for layer in backend._caches[0]._layers)
    assert backend.cache_bytes(128) == allocated == 128 * 2 * (2 + 6) * 3 * 34


@pytest.mark.parametrize("odd", [0, 1e-20, 1e30, np.nan])
def test_an_extreme_position_leaves_no_trace_once_it_is_rewound(isa, odd):
    graph, ids = attention_graph(64), np.zeros(6)
    usual = np.random.default_rng(0).normal(size=(6, 3 * 64)).astype(np.float32)
    spoiled, backend = usual.copy(), quantized(graph)
    spoiled[5, 64:] *= odd
    (result,) = backend.step(Batch.whole(ids, hidden=spoiled))
    assert np.isnan(result[5]).all() if np.isnan(odd) else np.isfinite(result).all()
    (again,) = backend.step(Batch.whole(ids[:2], 2, usual[2:4]))
    np.testing.assert_array_equal(again, quantized(graph).step(Batch.whole(ids, 0, usual))[0][2:4])


def test_attention_that_keeps_nothing_is_not_rounded():
    graph = attention_graph(64, causal=False)
    batch = Batch.whole(np.zeros(6), hidden=np.random.default_rng(0).normal(size=(6, 3 * 64)))
    np.testing.assert_array_equal(quantized(graph).step(batch), CpuBackend(graph).step(batch))
