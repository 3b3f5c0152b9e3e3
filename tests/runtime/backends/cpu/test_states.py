"""Recurrent states: against numpy's, and saved, restored and gone back to."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ggufsmith.container.weights import Tensor
from ggufsmith.graph import Graph, ops
from ggufsmith.runtime.backends.base import Batch
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.runtime.backends.cpu.states import SPARE_ROWS
from ggufsmith.runtime.backends.numpy import NumpyBackend
from ggufsmith.runtime.backends.recurrences import settled
from support.graphs import random_graph, random_tokens

HEADS, KEY_HEADS, LENGTH = 4, 2, 70


def recurrent_graph(head_width=21, taps=4, rates=(-1e-3, -0.1, -1, -300)):
    """It has no attention, and so no rounding to F16. The last head forgets at once."""
    qkv = ops.Input(ops.Value((2 * KEY_HEADS + HEADS) * head_width), 2 * HEADS)
    steps, strengths = ops.Input(ops.Value(HEADS)), ops.Input(ops.Value(HEADS), HEADS)
    weight = np.random.default_rng(0).normal(0, 0.7, (qkv.out.width, taps))
    mixed = ops.Convolve(ops.Value(qkv.out.width), qkv.out, Tensor.of("taps", weight))
    vectors = Tensor.of("rates", np.array(rates)), Tensor.of("bias", np.linspace(-1, 1, HEADS))
    out = ops.Value(HEADS * head_width)
    rule = ops.DeltaRule(out, mixed.out, steps.out, strengths.out, *vectors, KEY_HEADS)
    return Graph((qkv, steps, strengths, mixed, rule), (out,))


def inputs_of(graph, length=LENGTH):
    width = sum(op.out.width for op in graph.sources)
    return np.random.default_rng(1).normal(size=(length, width)).astype(np.float32)


def run(backend, hidden, start=0, stop=None):
    rows = hidden[start:stop]
    return backend.step(Batch.whole(np.zeros(len(rows)), start, rows))[0]


@pytest.mark.parametrize(("head_width", "taps"), [(1, 2), (21, 7), (128, 4)])
def test_any_widths_and_any_cut(isa, head_width, taps):
    graph = recurrent_graph(head_width, taps)
    hidden, backend = inputs_of(graph), CpuBackend(graph, 3)
    whole = run(CpuBackend(graph, 1), hidden)
    np.testing.assert_allclose(whole, run(NumpyBackend(graph), hidden), 1e-5, 1e-5)
    cuts = [0, 1, 2, 15, 16, 17, 50, 64, LENGTH]
    pieces = [run(backend, hidden, *span) for span in pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(pieces), whole)


@pytest.mark.parametrize("length", [0, 2, 32, 43])
def test_states_pass_between_back_ends(isa, length):
    graph = recurrent_graph()
    hidden = inputs_of(graph)
    ours, reference, restored = CpuBackend(graph), NumpyBackend(graph), CpuBackend(graph)
    whole = run(restored, hidden)
    for backend in (ours, reference) if length else ():
        run(backend, hidden, 0, length)
    saved, expected = ours.read_cache(0, length), reference.read_cache(0, length)
    for op, state, other in zip(graph.recurrences, saved, expected, strict=True):
        np.testing.assert_allclose(settled(op, state), other, 1e-5, 1e-5)
    for backend, contents in (reference, saved), (ours, expected):
        backend.write_cache(0, contents, length)
        np.testing.assert_allclose(run(backend, hidden, length), whole[length:], 1e-5, 1e-5)
    restored.write_cache(0, saved, length)
    np.testing.assert_array_equal(run(restored, hidden, length), whole[length:])


@pytest.mark.parametrize("taps", [2, 4, 7])
def test_guesses_are_taken_back_in_place_and_change_no_bit(isa, taps):
    graph, rng = recurrent_graph(taps=taps), np.random.default_rng(taps)
    hidden, backend, reference = inputs_of(graph, 200), CpuBackend(graph), CpuBackend(graph)
    whole, start, taken_back = run(reference, hidden), 0, []
    while start < 190:
        guesses = backend.most_guesses(0, start + 1)
        right = int(rng.integers(guesses + 1) * rng.integers(2))
        rows = hidden[start : start + 1 + guesses].copy()
        rows[1 + right :] *= -3
        batch = Batch.whole(np.zeros(len(rows)), start, rows)
        (result,) = backend.step(replace(batch, text_lengths={0: start + 1}))
        np.testing.assert_array_equal(result[: 1 + right], whole[start:][: 1 + right])
        start += 1 + right
        taken_back.append(guesses - right)
        run(reference, hidden, 0, start)
        np.testing.assert_equal(backend.read_cache(0, start), reference.read_cache(0, start))
    assert max(taken_back) == SPARE_ROWS


def test_a_nan_spreads_but_a_new_text_starts_clean(isa):
    graph = recurrent_graph()
    hidden, backend = inputs_of(graph), CpuBackend(graph)
    whole = run(backend, hidden)
    for columns in slice(HEADS), slice(HEADS, 2 * HEADS), slice(2 * HEADS, None):
        spoiled = hidden.copy()
        spoiled[20, columns] = np.nan
        result = run(backend, spoiled)
        np.testing.assert_array_equal(result[:20], whole[:20])
        assert np.isnan(result[20:]).all()
    np.testing.assert_array_equal(run(backend, hidden), whole)


def test_a_fading_state_never_turns_denormal(isa):
    graph = recurrent_graph(rates=[-0.5] * HEADS)
    hidden, backend = inputs_of(graph, 400), CpuBackend(graph)
    hidden[10:, HEADS : 2 * HEADS] = -100  # nothing more is learned
    for start in range(0, len(hidden), 16):
        run(backend, hidden, start, start + 16)
        state = backend.read_cache(0, start + 16)[-1]
        assert np.abs(state[state != 0]).min(initial=1) >= np.finfo(np.float32).tiny
    assert not state.any()


def test_going_back_to_a_snapshot_changes_no_bit():
    graph, text = random_graph(hybrid=True).selecting_outputs(), random_tokens(60)
    backend = CpuBackend(graph)
    backend.step(replace(Batch.whole(text[:21]), outputs=np.zeros(0, np.int32)))
    backend.keep_snapshot(0, 21, branches=True)
    backend.step(Batch.whole(random_tokens(40, seed=1), 21))
    assert backend.resume_point(0, 30, len(text)) == 21
    (again,) = backend.step(Batch.whole(text[21:], 21))
    np.testing.assert_array_equal(again, CpuBackend(graph).step(Batch.whole(text))[0][21:])
