"""How well a model predicts a text, and how far its predictions are from a base model's."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ggufsmith import arch
from ggufsmith.checkpoint.adapter.applying import adapted
from ggufsmith.checkpoint.sources import open_weights
from ggufsmith.container import Floats, Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath
from ggufsmith.graph import Graph
from ggufsmith.progress import PhaseProgress, Progress
from ggufsmith.runtime.backends import Backend, Batch, Indices, Placement, Run, open_backend
from ggufsmith.runtime.chunks import chunk_length, read_chunks
from ggufsmith.runtime.layerwise import HELD_TOKENS, groups, run_layer, total_width, widest_hidden
from ggufsmith.text import keys

_STEP_TOKENS = 256  # bounds the logits in memory, whatever the context


@dataclass(frozen=True)
class Divergence:
    """A model beside its base. Each `_error` is a standard error over the scored tokens."""

    base_perplexity: float
    base_perplexity_error: float
    kl: float  # the mean KL(base || model), in nats
    kl_error: float
    kl_99th_percentile: float
    top1_agreement: float  # the share of tokens at which both rank the same successor first
    top1_agreement_error: float


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    perplexity_error: float
    tokens: int  # those scored: the second half of each chunk
    chunks: int
    context: int
    divergence: Divergence | None

    def figures(self) -> dict[str, int | float]:
        """Its own and its divergence's, side by side."""
        figures = asdict(self)
        divergence = figures.pop("divergence") or {}
        return figures | divergence


@dataclass(frozen=True)
class Baseline:
    """A model that has read the chunks. Its head makes its logits again for each comparison."""

    source: str
    head: Graph
    states: Floats  # the head's inputs: [chunks, scored tokens of each, width]

    @classmethod
    def of(
        cls, weights: Weights, chunks: Indices, placement: Placement, progress: Progress
    ) -> Self:
        """A layer at a time, so that the base need not fit in memory. Its cache is never
        quantized, so that a divergence includes what the model's own cache loses."""
        arch.refuse_embedder(weights, "a KL divergence")
        placement = replace(placement, cache_type=None)
        *layers, head = arch.trace(weights).layers
        scored, parts = _scored(chunks.shape[1]), groups(chunks)
        states = np.empty((len(chunks), len(scored), total_width(head.inputs)), np.float32)
        for number, group in enumerate(parts):
            hidden = run_layer(layers[0], group, None, placement)
            for done, layer in enumerate(layers[1:], 2):
                hidden = run_layer(layer, group, hidden, placement)
                progress("Running the base", number * len(layers) + done, len(parts) * len(layers))
            first = number * len(parts[0])
            states[first : first + len(group)] = hidden.reshape(*group.shape, -1)[:, scored]
        return cls(weights.source, head.graph(), states)


def perplexity(
    model: StrPath,
    text: StrPath,
    base: StrPath | None,
    context: int | None,
    chunks: int | None,
    placement: Placement,
    progress: Progress,
    lora: StrPath | None = None,
) -> Perplexity:
    """Score a text file by llama-perplexity's method. A model is a GGUF file or a checkpoint.

    `lora` is an adapter for `model`, and not for `base`.
    """
    weights = adapted(open_weights(model), lora)
    arch.refuse_embedder(weights, "perplexity")
    ids, read = read_chunks(weights, text, context, chunks, adjustable=True), None
    graph = arch.trace(weights)
    if base is not None:
        base_weights = open_weights(base)
        _check_comparable(weights, base_weights, ids.shape[1])
        read = Baseline.of(base_weights, ids, placement, progress)
    return score(weights.source, graph, ids, read, placement, partial(progress, "Scoring"))


def score(
    source: str,
    graph: Graph,
    chunks: Indices,
    base: Baseline | None,
    placement: Placement,
    progress: PhaseProgress,
) -> Perplexity:
    columns: list[NDArray[Any]] = []
    placement = replace(placement, context=chunks.shape[1])
    with ExitStack() as stack:
        model = stack.enter_context(open_backend(graph.selecting_outputs(), placement))
        head = base and stack.enter_context(open_backend(base.head, placement))
        for number, chunk in enumerate(chunks):
            for batch, scored in _steps(chunk):
                predicted = [_predict(model, batch, source)]
                if not len(scored):
                    continue
                if base and head:
                    states = base.states[number, scored - len(chunk) // 2]
                    predicted.append(
                        _predict(head, Batch.whole(chunk[scored], 0, states), base.source)
                    )
                columns.append(_measure(chunk[scored + 1], *predicted))
            progress(number + 1, len(chunks))
    return _summary(np.concatenate(columns, axis=1), *chunks.shape)


def base_memory(weights: Weights, tokens: int) -> int:
    """Bytes that a `Baseline` takes at its peak, roughly: a layer's matrices, and hidden states."""
    arch.refuse_embedder(weights, "perplexity")
    layers = arch.trace(weights).layers
    matrices = (sum(m.nbytes for m in layer.graph().matrices()) for layer in layers)
    kept = total_width(layers[-1].inputs) * (tokens // 2)
    return max(matrices) + 4 * (kept + 2 * widest_hidden(layers) * min(tokens, HELD_TOKENS))


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _check_comparable(model: Weights, base: Weights, context: int) -> None:
    chunk_length(base, context)
    ours, theirs = (weights.metadata.get(keys.TOKENS, []) for weights in (model, base))
    # Converters spell placeholders and a few added tokens in their own ways.
    if len(ours) != len(theirs) or sum(map(str.__ne__, ours, theirs)) > len(ours) // 20:
        cause = f"its vocabulary is not that of {model.source}"
        raise Error(cause, "give --base the model that was quantized", file=base.source)


def _scored(length: int) -> Indices:
    """The positions in a chunk whose predictions count: its second half, where a token follows."""
    return np.arange(length // 2, length - 1, dtype=np.int32)


def _steps(chunk: Indices) -> Iterator[tuple[Batch, Indices]]:
    """Batches that cover a chunk, and the scored positions in each."""
    for start in range(0, len(chunk) - 1, _STEP_TOKENS):
        positions = np.arange(start, min(start + _STEP_TOKENS, len(chunk) - 1), dtype=np.int32)
        scored = np.intersect1d(positions, _scored(len(chunk)))
        runs, lengths = [Run(0, start, len(positions))], {0: len(chunk)}
        yield Batch(chunk[positions], runs, scored - start, text_lengths=lengths), scored


def _predict(backend: Backend, batch: Batch, source: str) -> Floats:
    (logits,) = backend.step(batch)
    if not np.isfinite(logits).all():
        raise Error("its logits are not finite", "convert the model again", file=source)
    return log_softmax(logits)


def _measure(successors: Indices, model: Floats, base: Floats | None = None) -> NDArray[Any]:
    """A column for each token: its surprise; with a base, also the base's, KL and agreement."""
    rows = np.arange(len(successors))
    measures = [-model[rows, successors]]
    if base is not None:
        kl = (np.exp(base) * (base - model)).sum(-1)
        measures += [-base[rows, successors], kl, model.argmax(-1) == base.argmax(-1)]
    return np.array(measures, np.float64)


def _summary(measures: NDArray[Any], chunks: int, context: int) -> Perplexity:
    surprise, *against_base = measures
    divergence = None
    if against_base:
        base_surprise, kl, agreement = against_base
        divergence = Divergence(
            *_perplexity(base_surprise), *_mean(kl), float(np.percentile(kl, 99)), *_mean(agreement)
        )
    return Perplexity(*_perplexity(surprise), len(surprise), chunks, context, divergence)


def _mean(values: NDArray[Any]) -> tuple[float, float]:
    """The mean and its standard error."""
    return float(values.mean()), float(values.std() / max(len(values) - 1, 1) ** 0.5)


def _perplexity(surprise: NDArray[Any]) -> tuple[float, float]:
    mean, error = _mean(surprise)
    return float(np.exp(mean)), float(np.exp(mean) * error)
