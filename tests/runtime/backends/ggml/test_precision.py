"""Sums that a GPU would keep in F16, and the sizes at which its kernels change."""

from dataclasses import replace

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.container import Tensor
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.types import F16, Q8_0
from ggufsmith.errors import Error, notices
from ggufsmith.graph import ops
from ggufsmith.graph.tracer import Tracer
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.ggml.plan import Plan
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.ggml_nodes import devices_of, node_names
from support.graphs import EXPERTS, attention_graph, random_graph, random_tokens
from support.measures import mean_kl
from support.running import MOST_KL

WIDTH, CACHED, LARGE = 64, 1024, 30_000


def two_attentions():
    """The first weighs all its values alike, and the second caches what the first gives."""
    t = Tracer({"shrink.weight": Tensor.of("shrink.weight", np.full((WIDTH, WIDTH), 2**-14))})
    zero, v = (t.record(ops.Input(ops.Value(WIDTH), start)) for start in (0, WIDTH))
    x = t.linear(t.attention(zero, zero, v, WIDTH), "shrink")
    return t.finish(t.linear(t.attention(x, x, x, WIDTH), "shrink")).selecting_outputs()


@pytest.mark.parametrize("outputs", [[], [39], range(40)])
def test_values_whose_sum_is_beyond_f16_give_the_right_result(gpu, outputs):
    """With no outputs, only the cache shows it."""
    graph, rows = two_attentions(), np.repeat([[0, LARGE]] * CACHED, WIDTH, axis=1)
    contents = [rows.reshape(CACHED, 2, WIDTH).swapaxes(0, 1), np.zeros((2, CACHED, WIDTH))]
    prompt = replace(Batch.whole([0] * 40, CACHED, rows[:40]), outputs=np.int32(outputs))
    reference = NumpyBackend(graph)
    with notices() as said, gpu.open(graph) as backend:
        for each in backend, reference:
            each.write_cache(0, contents, CACHED)
        for batch in prompt, Batch.whole([0], CACHED + 40, rows[:1]):
            np.testing.assert_allclose(backend.step(batch), reference.step(batch), rtol=0.01)
        if backend.device.family == "cuda":  # Metal sums in F32, and Vulkan does on some devices
            assert ["plain attention takes over" in line for line in said] == [True]
        assert len(devices_of(backend, "FLASH_ATTN_EXT")) == (0 if said else 2)


def test_a_recurrent_model_that_overflows_names_the_switch(gpu):
    random = np.random.default_rng(0)
    t = Tracer({"taps": Tensor.of("taps", random.normal(size=(2 * WIDTH, 4)))})
    x = t.convolve(t.record(ops.Input(ops.Value(2 * WIDTH))), "taps")
    graph = t.finish(t.attention(x, x, x, WIDTH))
    batch = Batch.whole([0], 0, random.normal(size=(1, 2 * WIDTH)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "overflowed", lambda plan, _: plan._lowered.may_overflow)
        with gpu.open(graph) as backend, pytest.raises(Error, match="FLASH_ATTENTION=0"):
            backend.step(batch)
        patch.setenv("GGUFSMITH_FLASH_ATTENTION", "0")
        with gpu.open(graph) as backend:
            assert mean_kl(NumpyBackend(graph).step(batch)[0], backend.step(batch)[0]) < MOST_KL
            assert not devices_of(backend, "FLASH_ATTN_EXT")


@pytest.mark.parametrize("cache_type", [F16, Q8_0], ids=str)
@pytest.mark.parametrize(("head_width", "heads", "kv_heads"), [(128, 32, 8), (512, 8, 1)])
def test_attention_of_a_real_size_far_into_a_text(
    real_gpu, cache_type, head_width, heads, kv_heads
):
    graph, random = attention_graph(head_width, heads, kv_heads), np.random.default_rng(0)
    reference, start = NumpyBackend(graph, cache_type=cache_type), 6000
    reference.write_cache(0, [random.normal(size=(2, start, kv_heads * head_width))], start)
    with real_gpu.open(graph, cache_type=cache_type.name.lower()) as backend:
        backend.write_cache(0, reference.read_cache(0, start), start)
        for count in (2048, 1, 3):
            hidden = random.normal(size=(count, (heads + 2 * kv_heads) * head_width))
            batch, start = Batch.whole([0] * count, start, hidden), start + count
            (found,), (wanted,) = backend.step(batch), reference.step(batch)
            error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
            assert error < 0.01, (count, error)  # F16 sums, or queries in 8 bits


def test_a_hybrid_of_a_real_size(real_gpu):
    sizes = {"width": 2048, "hidden": 512, "heads": 16, "kv_heads": (2, 4), "head_width": 128}
    graph = random_graph(F16, **sizes, chosen=EXPERTS, context=1100, long=1100, hybrid=True)
    reference = NumpyBackend(graph)
    with real_gpu.open(graph) as backend:
        for runs in [[Run(0, 0, 1050)], *([Run(0, 1050 + i, 1), Run(1, i, 1)] for i in range(4))]:
            ids = random_tokens(sum(run.count for run in runs), runs[0].start)
            batch = Batch(ids, runs, np.arange(len(ids), dtype=np.int32))
            assert (kl := mean_kl(reference.step(batch)[0], backend.step(batch)[0])) < MOST_KL, kl
        assert set(devices_of(backend)) == {backend.device.name}


@pytest.mark.parametrize("name", ["qwen3moe"])
def test_nodes_come_in_the_orders_that_gpus_fuse(one_target, path):
    graph = arch.trace(read_gguf(path))
    with one_target.open(graph, device="cpu") as backend:  # a GPU may reorder them
        backend.step(Batch.whole([1]))
        order = " ".join(node_names(backend))
    for fused in [
        "RMS_NORM MUL ROPE VIEW SET_ROWS",
        "RESHAPE ARGSORT VIEW GET_ROWS RESHAPE SOFT_MAX RESHAPE",
        "MUL_MAT_ID MUL_MAT_ID SWIGLU",
        "MUL VIEW VIEW",
    ]:
        assert order.count(fused) == len(graph.attentions), (fused, order)
