"""Follows transformers through the layers, running the file's own one at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ggufsmith import arch
from ggufsmith.container import Floats, Weights
from ggufsmith.container.types import F16, F32, Q8_0
from ggufsmith.evaluate.verify import limits
from ggufsmith.evaluate.verify.embedding import vector_distance
from ggufsmith.evaluate.verify.reference import Reference
from ggufsmith.evaluate.verify.report import Check
from ggufsmith.evaluate.verify.routing import run_as_routed
from ggufsmith.evaluate.verify.tensors import source_of
from ggufsmith.graph import Graph, Layer, Value, ops
from ggufsmith.progress import PhaseProgress
from ggufsmith.runtime.backends import Indices, Placement
from ggufsmith.runtime.backends.numpy import factor_of
from ggufsmith.runtime.layerwise import run_layer

_MOST_LOGIT_ROWS = 256  # a row can be a megabyte


def check_layers(
    file: Weights,
    expected: Weights,
    reference: Reference,
    ids: Sequence[int],
    placement: Placement,
    progress: PhaseProgress,
) -> list[Check]:
    """Each layer gets transformers' input, so that its error is its own. The logits come from a
    second stream, in which each layer gets the file's own output of the layer before.

    Whatever else a layer reads of earlier ones, such as their keys, is the file's own in both
    streams, and brings the noise of the layer that made it.
    """
    # Pages of a mapping would stay resident from layer to layer.
    tensors = {name: replace(tensor, mapped=None) for name, tensor in file.tensors.items()}
    file = replace(file, tensors=tensors)
    architecture, graph = arch.from_weights(file), arch.trace(file)
    (*layers, head), tokens = graph.layers, np.array(ids, np.int32)
    checks: list[Check] = []
    theirs = ours = np.zeros((len(ids), 1), np.float32)  # at the next layer's start
    carried_noises: dict[Value, float] = {}

    def on_hidden(wanted: Floats, choices: Indices | None) -> None:
        nonlocal theirs, ours
        progress(len(checks), len(layers))
        layer = layers[len(checks)]
        with np.errstate(all="ignore"):
            chunks, hidden = np.stack([tokens] * 2), np.r_[theirs, ours]
            both, moved = run_as_routed(layer, chunks, hidden, placement, choices)
        forced, ours = np.split(both, 2)
        found, carried = np.split(forced, [layer.end.width], axis=1)
        error = _relative_error(found, wanted, _passed_on(layer, theirs))
        error += float(moved[: len(ids)].mean())
        own = layer.graph([layer.end])
        inherited = (carried_noises.get(op.out, 0.0) for op in own.sources)
        noise = max([_noise(own, expected, placement), *inherited])
        carried_noises.update({x: noise for x in layer.outputs[1:] if x not in layer.inputs})
        checks.append(
            Check.measured(layer.name, "relative error", error, limits.layer_limit(noise))
        )
        theirs = np.hstack([wanted, carried])

    most = len(ids) if architecture.pooling else _MOST_LOGIT_ROWS
    rows = np.unique(np.linspace(0, len(ids) - 1, most).round().astype(int))
    wanted = reference.run(ids, rows.tolist(), on_hidden)
    with np.errstate(all="ignore"):
        logits = run_layer(head, tokens[None, rows], ours[rows], placement)
    noises = _noise(graph, expected, placement), _noise(head.graph(), expected, placement)
    if architecture.pooling:
        name, measure, limit = "vector", "cosine distance", limits.vector_limit(noises[0])
        distance = partial(vector_distance, pooling=architecture.pooling)
    else:
        name, measure, distance = "logits", "mean KL", partial(_mean_kl)
        limit = limits.kl_limit(*noises, float(np.linalg.norm(wanted)) / wanted.size**0.5)
    check = Check.measured(name, measure, distance(wanted, logits), limit)
    detail = f"{check.detail}, after {len(ids):,} tokens"
    if (window := max((op.window or 0 for op in graph.attentions), default=0)) >= len(ids):
        detail += f" (too few to reach the edge of the {window:,}-token window)"
    if has_experts := architecture.has_experts:
        detail += ", with transformers' choice of experts"
    checks.append(replace(check, detail=detail))
    if architecture.departures() and not architecture.stock_obstacle(file.tensors):
        stock = _logits(arch.trace(arch.as_llama_cpp_reads(file)), tokens, rows, placement)
        own = _logits(graph, tokens, rows, placement) if has_experts else logits
        gap = f"departs from this file's own {name} by a {measure} of {distance(own, stock):.1e}"
        checks.append(
            Check("llama.cpp", True, f"{gap}, with the settings that it ignores left out")
        )
    return checks


def _logits(graph: Graph, tokens: Indices, rows: Indices, placement: Placement) -> Floats:
    (*layers, head), hidden = graph.layers, np.zeros((len(tokens), 1), np.float32)
    with np.errstate(all="ignore"):
        for layer in layers:
            hidden = run_layer(layer, tokens[None], hidden, placement)
        return run_layer(head, tokens[None, rows], hidden[rows], placement)


def _noise(graph: Graph, expected: Weights, placement: Placement) -> float:
    """That of the coarsest tensor, or of the back end's own rounding."""
    used = [tensor for op in graph.ops for tensor in op.tensors().values()]
    sources = (source_of(t.name, expected.tensors) for t in used)  # a fused matrix has none
    noises = [
        limits.noise(t.type, s.type if s else F32) for t, s in zip(used, sources, strict=True)
    ]
    if placement.backend != "numpy":  # an F16 cache, and activations rounded to suit the weights
        noises += [2 * limits.noise(F16)] if graph.attentions else []
        noises += [2 * limits.noise(Q8_0 if t.type.quantized else t.type) for t in used]
    return max(noises, default=0.0)


def _passed_on(layer: Layer, hidden: Floats) -> Floats:
    """The stream after the layer, if that added nothing. A layer may scale its whole result."""
    last = next((op for op in layer.ops if op.out is layer.end), None)
    with np.errstate(all="ignore"):
        return hidden[:, : layer.end.width] * (
            factor_of(last) if isinstance(last, ops.Scale) else 1
        )


def _relative_error(found: Floats, wanted: Floats, before: Floats) -> float:
    """Against what the layer adds, which the stream itself can dwarf; each token counts alike."""
    added = np.linalg.norm(wanted - before, axis=1) + 1e-3 * np.linalg.norm(wanted, axis=1)
    with np.errstate(all="ignore"):
        return float(np.mean(np.linalg.norm(found - wanted, axis=1) / np.maximum(added, 1e-30)))


def _mean_kl(wanted: Floats, found: Floats) -> float:
    total = 0.0
    with np.errstate(all="ignore"):
        for pair in zip(wanted, found, strict=True):
            logits = np.array(pair, np.float64)
            logits -= logits.max(1, keepdims=True)
            p, q = logits - np.log(np.exp(logits).sum(1, keepdims=True))
            total += np.exp(p) @ (p - q)
    return float(total / len(wanted))
