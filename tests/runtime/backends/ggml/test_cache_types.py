"""The q8_0 cache, against the numpy back end's."""

import numpy as np
import pytest

from ggufsmith.container import Tensor
from ggufsmith.container.types import Q8_0
from ggufsmith.errors import notices
from ggufsmith.graph import Graph
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.blocks import BLOCK, from_blocks
from ggufsmith.runtime.backends.ggml import lowering
from ggufsmith.runtime.backends.ggml.layers import layers_that_fit
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.ggml_nodes import devices_of
from support.graphs import EXPERTS, attention_graph, random_graph, random_tokens
from support.measures import mean_kl
from support.running import MOST_KL

RUNS = [[(0, 0, 20), (1, 0, 7)], [(1, 7, 1), (0, 20, 1)], [(2, 0, 270)], [(2, 270, 2), (1, 8, 3)]]


def test_windows_sinks_and_shared_caches(target):
    graph = random_graph(head_width=64, chosen=EXPERTS, hybrid=True).selecting_outputs()
    reference = NumpyBackend(graph, cache_type=Q8_0)
    with target.open(graph, cache_type="q8_0") as backend:
        for runs in RUNS:
            tokens = random_tokens(count := sum(run[2] for run in runs), seed=count)
            batch = Batch(tokens, [Run(*run) for run in runs], np.arange(1, count, dtype=np.int32))
            assert mean_kl(reference.step(batch)[0], backend.step(batch)[0]) < MOST_KL, runs
        held = (each.read_cache(1, 11)[0] for each in (backend, reference))
        ours, exact = (from_blocks(graph.attentions[0], blocks) for blocks in held)
        np.testing.assert_allclose(ours, exact, atol=0.02)


def attend(target, flash):
    """With a window, far into the cache. Returns the devices of its flash nodes, and of all."""
    graph = attention_graph(64, 4, 2, window=11, sinks=Tensor.of("sinks", np.arange(4)))
    reference, random = NumpyBackend(graph, cache_type=Q8_0), np.random.default_rng(0)
    batch = Batch.whole(np.zeros(3), 300, random.normal(size=(3, 8 * 64)))
    contents = [random.normal(size=(2, 300, 2 * 64))]
    with pytest.MonkeyPatch.context() as patch, target.open(graph, cache_type="q8_0") as backend:
        patch.setattr(lowering, "lacks_flash_kernel", lambda *_: not flash)
        for each in backend, reference:
            each.write_cache(0, contents, 300)
        # ggml rounds the queries to 8 bits too.
        np.testing.assert_allclose(backend.step(batch), reference.step(batch), atol=0.02)
        return devices_of(backend, "FLASH_ATTN_EXT"), devices_of(backend)


@pytest.mark.parametrize("flash", [True, False])
def test_with_flash_attention_and_without(target, flash):
    assert len(attend(target, flash)[0]) == flash


@pytest.mark.parametrize("flash", [True, False])
def test_all_of_it_stays_on_a_gpu(gpu, flash):
    flashes, devices = attend(gpu, flash)
    assert len(flashes) == flash and "CPU" not in devices


def test_blocks_are_kept_as_they_are_while_the_cache_grows(one_target):
    graph, random = attention_graph(64, 4, 2), np.random.default_rng(0)
    reference = NumpyBackend(graph, cache_type=Q8_0)
    with one_target.open(graph, cache_type="q8_0") as backend:
        for sequence in range(3):
            reference.write_cache(sequence, [random.normal(size=(2, 200, 128))], 200)
            backend.write_cache(sequence, reference.read_cache(sequence, 200), 200)
        for sequence in range(3):
            (ours,), (given,) = (each.read_cache(sequence, 200) for each in (backend, reference))
            assert ours.dtype == BLOCK and ours.tobytes() == given.tobytes()
        (layer,) = backend._cache.pools[None].layers.values()
        assert 2 * layer.arena.ggml.nbytes(layer.keys) == backend.cache_bytes(layer.capacity)


def test_other_head_widths_keep_f16_and_say_so_once(one_target):
    graph, batch = random_graph(head_width=80), Batch.whole(random_tokens(9))
    with notices() as warnings:
        backend = one_target.open(graph, cache_type="q8_0")
    with backend, one_target.open(graph) as plain:
        np.testing.assert_array_equal(backend.step(batch), plain.step(batch))
        assert backend.cache_bytes(100) == plain.cache_bytes(100)
    (warning,) = warnings
    assert "those of 80 keep an f16 cache" in warning


def test_more_layers_fit_on_a_gpu():
    (op,) = attention_graph(128, 64, 64).attentions  # 128 MiB with 4,096 tokens, or 68
    layers, free = [Graph((op,), ())] * 12, 1200 << 20
    fitting = [layers_that_fit(layers, "vulkan", free, 4096, in_blocks=x) for x in ((), (op,))]
    assert fitting == [5, 9]
