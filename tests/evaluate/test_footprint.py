"""The estimate of a model's memory, against what the cpu back end allocates."""

from dataclasses import replace

import pytest

from ggufsmith import arch
from ggufsmith.container import read_gguf
from ggufsmith.container.types import F16, Q8_0
from ggufsmith.evaluate import footprint as estimate
from ggufsmith.runtime.backends import Batch, Placement, open_backend
from ggufsmith.runtime.backends.cpu import cache, matrices
from ggufsmith.runtime.backends.cpu.memory import allocate
from support.tiny import NAMES, tiny


def recording(monkeypatch, module):
    """The sizes of what `module` allocates from now on."""
    sizes = []
    monkeypatch.setattr(module, "allocate", lambda size: sizes.append(size) or allocate(size))
    return sizes


@pytest.mark.parametrize("cache_type", [F16, Q8_0], ids=str)
@pytest.mark.parametrize("name", ["llama", "deci", "gemma3", "gemma4", "gptj"])
def test_a_full_cache_is_what_the_back_end_holds(name, cache_type, monkeypatch):
    weights, context = read_gguf(tiny(name).gguf()), 1100  # no power of two, and past a ring
    graph = arch.trace(weights).selecting_outputs()
    placement = Placement(context=context, cache_type=cache_type.name)
    with open_backend(graph, placement) as backend:
        monkeypatch.setattr(estimate, "_PANEL", backend.kernels.panel)
        for start in range(0, context, 512):
            backend.step(Batch.whole([1] * min(512, context - start), start))
        layers = backend._caches[0]._layers
        sizes = recording(monkeypatch, cache)
        for layer in layers:
            layer.grown(layer.capacity, 0)
    assert max(layer.capacity for layer in layers) == 1152
    assert estimate.footprint(weights, context, cache_type).cache == sum(sizes)


@pytest.mark.parametrize("name", NAMES)
def test_it_reads_no_layer_and_is_no_less_than_what_loading_and_a_step_take(name, monkeypatch):
    weights, sizes = read_gguf(tiny(name).gguf("Q8_0")), recording(monkeypatch, matrices)
    learned = (t for t in weights.tensors.values() if t.name.endswith(("weight", "bias")))
    layers = {t.name: replace(t, read=None) for t in learned if t.name.startswith("blk.")}
    needs = estimate.footprint(replace(weights, tensors=weights.tensors | layers), 512)
    with open_backend(arch.trace(weights).selecting_outputs(), Placement()) as backend:
        assert sizes[0] <= needs.weights
        assert 0.1 < 512 * backend._arena_row_bytes / needs.working <= 1
