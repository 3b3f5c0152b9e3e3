"""How many layers go to a GPU, what running out says, and that memory comes back."""

import gc
import logging
import resource
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from ggufsmith.container.types import F16, Q4_0
from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error, log
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.graph.tracer import Tracer
from ggufsmith.runtime.backends.base import Batch
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.layers import layers_that_fit
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.graphs import attention_graph

MiB = 1 << 20
LAYER_BYTES = 72 * MiB  # as Q4_0; they would take 512 MiB as F32
WIDTH = 8192


def zeros(name, rows):
    def read(start, stop):
        return np.zeros((stop - start, Q4_0.row_bytes(WIDTH)), np.uint8)

    return Tensor(f"{name}.weight", (rows, WIDTH), Q4_0, read)


def heavy_graph(layers):
    """Each layer has LAYER_BYTES of weights, and 32 KiB of cache for each token."""
    names = [f"blk.{i}.{part}" for i in range(layers) for part in ("in", "out")]
    tensors = [zeros("token_embd", 1), *(zeros(name, WIDTH) for name in names)]
    g = Tracer({tensor.name: tensor for tensor in tensors})
    x = g.embed("token_embd")
    for i in range(layers):
        x = g.linear(x, f"blk.{i}.in")
        x = g.tap(f"blk.{i}", g.linear(g.attention(x, x, x, 128), f"blk.{i}.out"))
    return g.finish(x)


def wasteful_graph():
    g = Tracer({"token_embd.weight": zeros("token_embd", 1)})
    x = g.embed("token_embd")
    return g.finish(reduce(g.add, [g.scale(x, 2) for _ in range(40)]))  # 16 MiB each, all at once


def empty_cache(graph, tokens):
    return [np.broadcast_to(np.float16(0), (2, tokens, WIDTH)) for _ in graph.attentions]


def process_bytes(kind):
    return int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0]) * 1024


@contextmanager
def only_more_memory(count):
    """The software device allocates from this process, so this is its limit too."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes("VmSize") + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextmanager
def reporting_free(count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Device, "memory", lambda device: (count, count))
        yield


def test_by_default_as_many_layers_as_fit_go_to_the_gpu(software_gpu):
    notices = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: notices.append(record.getMessage())
    log.addHandler(handler)
    # A layer with 4,096 tokens takes 200 MiB, and 552 MiB are kept for the driver and for scratch.
    for free, context, expected in [(1200, None, 3), (1000, None, 2), (1000, 8192, 1)]:
        with (
            reporting_free(free * MiB),
            software_gpu.open(heavy_graph(3), context=context) as backend,
        ):
            assert backend.gpu_layers == expected, (free, backend.gpu_layers)
    log.removeHandler(handler)
    assert len(notices) == 2 and "enough for 2 of 3 layers" in notices[0], notices
    with reporting_free(600 * MiB), pytest.raises(Error, match="too little for one layer"):
        software_gpu.open(heavy_graph(3))


def test_a_full_gpu_suggests_a_layer_count(fillable_gpu):
    graph = heavy_graph(6)
    fillable_gpu.open(heavy_graph(1)).close()  # starts the driver
    advice = "Vulkan0 is out of memory; try --gpu-layers {},"
    with (
        reporting_free(1000 * MiB),
        only_more_memory(4 * LAYER_BYTES),
        pytest.raises(Error, match=advice.format(2)),
    ):
        fillable_gpu.open(graph, gpu_layers=6)

    graph = heavy_graph(2)
    with fillable_gpu.open(graph) as backend:
        # The second layer's is too much, by more than the attempt above leaves free in the heap.
        with only_more_memory(300 * MiB), pytest.raises(Error, match=advice.format(1)):
            backend.write_cache(0, empty_cache(graph, 8192), 8192)
        backend.write_cache(0, empty_cache(graph, 512), 512)

    with (
        fillable_gpu.open(wasteful_graph()) as backend,
        only_more_memory(200 * MiB),
        pytest.raises(Error, match=advice.format(0)),
    ):
        backend.step(Batch.whole([0] * 512))


def test_a_cache_beyond_the_real_size_of_a_gpu_is_refused(real_gpu):
    with real_gpu.open(graph := heavy_graph(1)) as backend:
        tokens = backend.device.memory()[1] // (2 * WIDTH)  # twice as many as it has room for
        with pytest.raises(Error, match="is out of memory; try --gpu-layers 0"):
            backend.write_cache(0, empty_cache(graph, tokens), tokens)
        assert not backend.step(Batch.whole([0]))[0].any()


def test_running_out_on_the_cpu_device_is_survived(without_gpu):
    graph = heavy_graph(1)
    with without_gpu.open(graph) as backend:
        with only_more_memory(100 * MiB), pytest.raises(Error, match="CPU is out of memory; use"):
            backend.write_cache(0, empty_cache(graph, 65536), 65536)
        assert not backend.step(Batch.whole([0]))[0].any()


def test_running_out_of_scratch_memory_is_survived(target):
    with target.open(wasteful_graph(), device="cpu", threads=1) as backend:
        with only_more_memory(200 * MiB), pytest.raises(Error, match="CPU is out of memory"):
            backend.step(Batch.whole([0] * 512))
        assert not backend.step(Batch.whole([0]))[0].any()


@pytest.mark.parametrize(("free", "pieces"), [(8000, [600]), (1000, [512, 88])])
def test_a_gpu_with_room_takes_a_prompt_in_longer_pieces(gpu, free, pieces):
    graph, hidden = attention_graph(64), np.random.default_rng(0).normal(size=(600, 3 * 64))
    batch = Batch.whole([0] * 600, 0, hidden)
    with reporting_free(free * MiB), gpu.open(graph) as backend, pytest.MonkeyPatch.context() as m:
        run, found = backend._run, []
        m.setattr(backend, "_run", lambda runs, *x: found.append(runs[0].count) or run(runs, *x))
        np.testing.assert_allclose(backend.step(batch), NumpyBackend(graph).step(batch), atol=0.01)
        assert found == pieces and backend.most_step_tokens == 2048


def assert_memory_comes_back(target):
    graph = heavy_graph(2)
    target.open(heavy_graph(1)).close()
    for close in (True, False):
        before = process_bytes("VmRSS")
        backend = target.open(graph)
        backend.write_cache(0, empty_cache(graph, 1024), 1024)
        held = process_bytes("VmRSS") - before
        assert 2 * LAYER_BYTES + 32 * MiB < held < 4 * LAYER_BYTES, held  # still quantized
        if close:
            backend.close()
        else:
            del backend
            gc.collect()
        assert (kept := process_bytes("VmRSS") - before) < held / 4, kept


def test_closing_or_dropping_frees_the_cpu_device(without_gpu):
    assert_memory_comes_back(without_gpu)


def test_closing_or_dropping_frees_the_gpu(software_gpu):
    assert_memory_comes_back(software_gpu)


def test_cuda_keeps_room_for_its_f32_copy_of_a_16_bit_matrix():
    matrix = Tensor("w", (WIDTH, WIDTH), F16, None)  # 128 MiB, and 256 as F32
    layers = [Graph((ops.Linear(ops.Value(WIDTH), ops.Value(WIDTH), matrix, None),), ())] * 8
    assert [layers_that_fit(layers, kind, 1200 * MiB, 1) for kind in ("vulkan", "cuda")] == [5, 3]


def test_experts_that_stay_on_the_cpu_leave_room_for_more_layers():
    stack, x = Tensor("w", (2, WIDTH, WIDTH), Q4_0, None), ops.Value(WIDTH)  # 72 MiB
    g = Tracer({f"ffn_{name}_exps.weight": stack for name in ("gate", "up", "down")})
    g.experts(x, ops.Value(2), 1, "silu", True)
    layers = [g.finish(x)] * 8
    assert [layers_that_fit(layers, "vulkan", 1200 * MiB, 1, on) for on in (False, True)] == [2, 8]


def test_recurrent_states_take_room_and_a_shared_cache_takes_none():
    x, one = ops.Value(WIDTH), ops.Value(1)
    owner = ops.Attention(x, x, x, x, 1, 1, 1, None, None)  # 128 MiB with 4,096 tokens
    layers = [Graph((owner,), ()), *[Graph((ops.SharedAttention(x, x, owner),), ())] * 7]
    assert layers_that_fit(layers, "vulkan", 700 * MiB, 4096) == 8

    vector = Tensor.of("a", np.zeros(1))
    rule = ops.DeltaRule(ops.Value(4096), x, one, one, vector, vector, 1)  # 64 MiB a sequence
    layers = [Graph((rule,), ())] * 12
    assert [layers_that_fit(layers, "vulkan", 1200 * MiB, 1, sequences=n) for n in (1, 2)] == [8, 3]
