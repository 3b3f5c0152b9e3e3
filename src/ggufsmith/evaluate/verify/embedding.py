"""Holds an embedder's settings, and its vector, to the checkpoint's."""

from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np

from ggufsmith import arch
from ggufsmith.arch.embedder import OWN_VERSION, Embedder
from ggufsmith.container import Floats, Weights
from ggufsmith.errors import Error, listed
from ggufsmith.evaluate.verify.report import Check
from ggufsmith.runtime.embedding import EmbeddingTask


def check_embedder(file: Weights, expected: Weights) -> Iterator[Check]:
    """Another tool's file has a key only for the pooling, so the rest can only warn."""
    if not (wanted := _settings(expected)):
        return
    try:
        found = _settings(file)
    except Error as error:
        yield Check("embedder", False, str(error))
        return
    if not found or found["pooling"] != wanted["pooling"]:
        pooling = found["pooling"] if found else "absent"
        yield Check("embedder", False, f"its pooling is {pooling}, not {wanted['pooling']}")
        return
    problems = [
        f"{k} is {x!r:.80}, not {wanted[k]!r:.80}" for k, x in found.items() if x != wanted[k]
    ]
    if problems and OWN_VERSION not in file.metadata:
        detail = f"{listed(problems, separator='; ')}; llama.cpp's keys cannot say those"
        yield Check("embedder", True, detail, warning=True)
    else:
        yield Check.of("embedder", problems, "pooling, normalising, length limit and prompts agree")


def _settings(weights: Weights) -> dict[str, object] | None:
    if not (embedder := arch.embedder_of(weights)):
        return None
    most = embedder.limit(arch.from_weights(weights).context)
    prompts = {name: text for name, text in embedder.prompts.items() if text}
    return asdict(replace(embedder, max_tokens=most, prompts=prompts))


def vector_distance(wanted: Floats, found: Floats, pooling: str) -> float:
    """Between the vectors of two texts' last hidden states: half the squared relative error, which
    for equal lengths is 1 - cosine. Only `found` is pooled by the code that `embed` runs."""
    task = EmbeddingTask([0] * len(found), Embedder(pooling, False), found.shape[1], False)
    try:
        task.take(found)
    except Error:
        return np.nan
    pooled = {"mean": wanted.mean(0), "cls": wanted[0], "last": wanted[-1]}[pooling]
    return float(np.square(task.vector - pooled).sum() / (2 * np.square(pooled).sum() + 1e-30))
