"""What ops say of themselves, held to what running them shows."""

from dataclasses import replace

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.container import read_gguf
from ggufsmith.graph import Value, ops
from ggufsmith.runtime.backends import Batch, Run
from ggufsmith.runtime.backends.checks import check_shapes
from ggufsmith.runtime.backends.numpy import NumpyBackend
from support.graphs import random_graph, random_tokens
from support.tiny import tiny

GRAPH, BATCH = random_graph(hybrid=True), Batch.whole(random_tokens(9))


def test_the_random_graph_has_every_op():
    """So each back end, and the gradients, are tested on every op."""
    kinds = {x for x in vars(ops).values() if isinstance(x, type) and issubclass(x, ops.Op)}
    used = {type(op) for op in GRAPH.selecting_outputs().ops + GRAPH.layers[1].graph().ops}
    assert kinds - used == {ops.Op, ops.Source, ops.Recurrence}


def test_an_op_fits_until_one_of_its_values_has_another_width():
    for op in GRAPH.ops:
        assert op.fits()
        for name in ("out", *op.operands()) if not isinstance(op, ops.Columns) else ("x",):
            other = Value(2 if getattr(op, name).width == 1 else 1)
            assert not replace(op, **{name: other}).fits(), (op, name)


def test_an_op_needs_all_rows_exactly_if_a_row_alone_comes_out_otherwise():
    graph = GRAPH.cut([op.out for op in GRAPH.ops])
    values = dict(zip(graph.results, NumpyBackend(graph).step(BATCH), strict=True))
    last = {x: value[-1:] for x, value in values.items()}
    for op in set(graph.ops) - set(graph.sources):
        if isinstance(op, ops.Rope):  # which is told each row's position
            continue
        alone = NumpyBackend(graph)._execute(op, last, Batch.whole(BATCH.tokens[-1:]))
        assert op.needs_all_rows != np.allclose(alone, last[op.out], atol=1e-5), op


def test_the_last_layers_that_share_caches_run_only_on_the_rows_asked_for():
    graph = GRAPH.selecting_outputs()
    shared = [op for op in graph.ops if isinstance(op, ops.SharedAttention)]
    assert [op.owner for op in shared] == graph.attentions == GRAPH.attentions[:2]
    assert {op.out for op in shared} <= check_shapes(graph)
    runs, outputs = [Run(0, 0, 30), Run(1, 0, 4), Run(2, 0, 6)], np.array([3, 20, 29, 39], np.int32)
    batch = Batch(random_tokens(40), runs, outputs)
    (some,), (every,) = (NumpyBackend(each).step(batch) for each in (graph, GRAPH))
    np.testing.assert_allclose(some, every[outputs], atol=1e-5)


def test_the_state_is_what_a_back_end_keeps():
    backend = NumpyBackend(GRAPH)
    backend.step(BATCH)
    kept = backend.read_cache(0, 9)
    assert GRAPH.state_shapes(9) == [array.shape for array in kept]
    assert GRAPH.state_bytes(9, 4) == sum(array.nbytes for array in kept)


def test_the_work_is_what_torch_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, torch.no_grad():
        tiny("gpt2").model(torch.ones((1, 7), dtype=torch.long))
    graph = arch.trace(read_gguf(tiny("gpt2").gguf()))
    assert 2 * 7 * graph.work(7) == counter.get_total_flops()


@pytest.mark.parametrize("name", ["llama", "nemotron"])
def test_layers_share_the_ops_out_and_run_one_after_another(name):
    graph, hidden = arch.trace(read_gguf(tiny(name).gguf(layout="native"))), None
    blocks = [f"blk.{i}" for i in range(tiny(name).config["num_hidden_layers"])]
    assert [layer.name for layer in graph.layers] == ["embedding", *blocks, "head"]
    assert tuple(op for layer in graph.layers for op in layer.ops) == graph.ops
    for layer in graph.layers:
        (hidden,) = NumpyBackend(layer.graph()).step(replace(BATCH, hidden=hidden))
    np.testing.assert_array_equal(hidden, NumpyBackend(graph).step(BATCH)[0])


def test_a_layer_hands_on_what_later_ones_read():
    hidden = None
    for layer in GRAPH.layers:
        hidden = np.hstack(NumpyBackend(layer.graph()).step(replace(BATCH, hidden=hidden)))
    np.testing.assert_array_equal(hidden, NumpyBackend(GRAPH).step(BATCH)[0])
    assert [len(layer.outputs) for layer in GRAPH.layers] == [1, 4, 6, 6, 4, 1, 1]
