"""Bad batches and graphs, scarce memory, forks, signals and the choice of kernels."""

import os
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from ggufsmith import machine
from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.cpu import CpuBackend, cache, instruction_sets
from support.graphs import VOCABULARY, random_graph, random_tokens
from support.waiting import wait_for

GRAPH = random_graph()
BATCH = Batch.whole(random_tokens(30))


def logits(backend, batch=BATCH):
    return backend.step(batch)[0]


def thread_ids():
    if not os.path.isdir("/proc/self/task"):  # noqa: PTH112
        pytest.skip("needs Linux's /proc")
    return set(os.listdir("/proc/self/task"))  # noqa: PTH208


def test_the_best_kernels_are_the_default(monkeypatch):
    monkeypatch.delenv("GGUFSMITH_ISA", raising=False)
    assert open_backend(GRAPH, Placement()).kernels.name == instruction_sets()[0]
    monkeypatch.setenv("GGUFSMITH_ISA", "Scalar")
    assert CpuBackend(GRAPH).kernels.name == "scalar"
    monkeypatch.setenv("GGUFSMITH_ISA", "mmx")
    with pytest.raises(Error, match=r"GGUFSMITH_ISA is mmx.*scalar"):
        CpuBackend(GRAPH)


@pytest.mark.parametrize(
    "batch",
    [
        Batch.whole([VOCABULARY]),
        Batch.whole([-1]),
        Batch.whole([]),
        Batch.whole([1], start=31),
        Batch.whole([1], start=-1),
        Batch.whole([1] * 380, start=30),  # past the learned positions
        replace(BATCH, runs=[Run(0, 0, 31)]),
        replace(BATCH, runs=[Run(0, 0, 35), Run(1, 0, -5)]),
        replace(BATCH, runs=[Run(0, 0, 15), Run(0, 15, 15)]),
        replace(BATCH, outputs=np.array([30], np.int32)),
        replace(BATCH, outputs=np.zeros(31, np.int32)),
    ],
)
def test_a_bad_batch_is_refused_and_harms_nothing(batch):
    backend, untouched = CpuBackend(GRAPH.selecting_outputs()), CpuBackend(GRAPH)
    backend.step(BATCH), untouched.step(BATCH)
    with pytest.raises(Error):
        backend.step(batch)
    following = Batch.whole([5], start=30)
    np.testing.assert_array_equal(logits(backend, following), logits(untouched, following))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (ops.Linear, {"weight": Tensor.of("w", np.ones((48, 99)))}),
        (ops.Linear, {"bias": Tensor.of("b", np.ones(47))}),
        (ops.Norm, {"group": 30}),
        (ops.Rope, {"frequencies": np.ones(5, np.float32)}),
        (ops.Attention, {"kv_heads": 3}),
        (ops.Columns, {"start": 1000}),
    ],
)
def test_shapes_that_disagree_never_reach_the_kernels(kind, changes):
    first = next(op for op in GRAPH.ops if isinstance(op, kind))
    changed = tuple(replace(op, **changes) if op is first else op for op in GRAPH.ops)
    with pytest.raises(Error, match="do not fit together"):
        CpuBackend(Graph(changed, GRAPH.results))


def test_a_cache_of_another_shape_or_length_is_refused():
    backend = CpuBackend(GRAPH)
    backend.step(BATCH)
    with pytest.raises(Error, match="holds 30"):
        backend.read_cache(0, 31)
    with pytest.raises(Error, match="another model"):
        backend.write_cache(0, backend.read_cache(0, 30)[::-1], 30)


def test_weights_that_fit_neither_memory_nor_a_mapping(monkeypatch):
    unmapped = [
        replace(op, weight=replace(op.weight, mapped=None)) if isinstance(op, ops.Linear) else op
        for op in GRAPH.ops
    ]
    graph = Graph(tuple(unmapped), GRAPH.results)
    np.testing.assert_array_equal(logits(CpuBackend(graph)), logits(CpuBackend(GRAPH)))
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    with pytest.raises(Error, match="not enough memory for the model's weights"):
        CpuBackend(graph)


def test_a_cache_that_could_not_grow_is_still_whole(monkeypatch):
    text, backend, allocate = random_tokens(300), CpuBackend(GRAPH), cache.allocate
    backend.step(Batch.whole(text[:100]))
    with monkeypatch.context() as patch:
        extra = iter([0, 1 << 62])  # the first layer grows, and the second cannot
        patch.setattr(cache, "allocate", lambda size: allocate(size + next(extra)))
        with pytest.raises(Error, match="not enough memory for 200 more tokens"):
            backend.step(Batch.whole(text[100:], start=100))
    expected = logits(CpuBackend(GRAPH), Batch.whole(text))[100:101]
    np.testing.assert_array_equal(logits(backend, Batch.whole(text[100:101], start=100)), expected)


def test_closing_ends_the_threads():
    backend = CpuBackend(GRAPH, 4)
    before = thread_ids()
    backend.step(BATCH)
    workers = thread_ids() - before
    assert len(workers) == 3
    backend.close(), backend.close()
    wait_for(lambda: not workers & thread_ids(), 10)  # a thread's entry outlasts its join
    with pytest.raises(Error, match="closed"):
        backend.step(BATCH)


def test_idle_threads_sleep():
    backend = CpuBackend(GRAPH, 4)
    backend.step(BATCH)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    backend = CpuBackend(GRAPH, 3)
    expected = logits(backend)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(600)
            right = np.array_equal(logits(backend), expected) and len(thread_ids()) == 3
            backend.close()
            os._exit(0 if right else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(logits(backend), expected)


def test_another_thread_can_interrupt_a_long_step(monkeypatch):
    monkeypatch.setenv("GGUFSMITH_ISA", "scalar")
    weight, chain = Tensor.of("w", np.eye(1024)), [ops.Input(ops.Value(1024))]
    for _ in range(5000):  # minutes of work, unless the step lets go of the GIL and listens
        chain.append(ops.Linear(ops.Value(1024), chain[-1].out, weight, None))
    backend = CpuBackend(Graph(tuple(chain), (chain[-1].out,)), 2)
    hidden = np.ones((1024, 1024), np.float32)

    def interrupt(*_):
        raise InterruptedError

    previous = signal.signal(signal.SIGUSR1, interrupt)
    start = time.process_time()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(InterruptedError):
        backend.step(Batch.whole(np.zeros(1024), hidden=hidden))
    signal.signal(signal.SIGUSR1, previous)
    assert time.process_time() - start < 20  # of the processor's time, whatever else is running
