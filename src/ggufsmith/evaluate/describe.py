"""What `inspect` reports about a file, as plain data."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from ggufsmith import arch
from ggufsmith.arch.base import TRUE_ARCHITECTURE
from ggufsmith.container import Weights
from ggufsmith.errors import Error, error_line, notices
from ggufsmith.graph import Graph, ops
from ggufsmith.text.tokenizer import Tokenizer

_MOST_ITEMS = 128  # a per-layer array is shown whole, a vocabulary is not


def describe(weights: Weights) -> dict[str, Any]:
    tensors = weights.tensors.values()
    stored_as = weights.metadata.get("general.architecture")
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    bytes_by_type: Counter[str] = Counter()
    for tensor in tensors:
        bytes_by_type[tensor.type.name] += tensor.nbytes
    return {
        "file": weights.source,
        "architecture": _plain(weights.metadata.get(TRUE_ARCHITECTURE, stored_as)),
        "stored_as": _plain(stored_as),
        "parameters": parameters,
        "tensor_bytes": bytes_by_type.total(),
        "bits_per_weight": round(8 * bytes_by_type.total() / max(1, parameters), 3),
        "bytes_by_type": dict(bytes_by_type.most_common()),
        **_running(weights, parameters),
        "metadata": {key: _plain(value) for key, value in weights.metadata.items()},
        "tensors": [
            {"name": t.name, "shape": list(t.shape), "type": t.type.name, "bytes": t.nbytes}
            for t in tensors
        ],
    }


def longest_context(description: dict[str, Any]) -> int:
    """0 for a model that we cannot run."""
    embedder = description["embedder"]
    return int(embedder["max_tokens"] if embedder else description["context"] or 0)


def _running(weights: Weights, parameters: int) -> dict[str, Any]:
    """The layout, the context, what a token uses, the F16 KV cache, and what runs the file."""
    try:
        architecture, graph = arch.from_weights(weights), arch.trace(weights).selecting_outputs()
        embedder = arch.embedder_of(weights)
    except Error as error:
        return {
            "layout": None,
            "context": None,
            "active_parameters": None,
            "cache_bytes_per_token": None,
            "recurrent_state_bytes": None,
            "cache_bytes": None,
            "embedder": None,
            "runtimes": _refused(error_line(error.cause, error.way_out)),
        }
    obstacle = architecture.stock_obstacle(weights.tensors)
    described = embedder and asdict(embedder) | {
        "width": architecture.width,
        "max_tokens": embedder.limit(architecture.context),
    }
    runtimes = {
        "ggufsmith": _runtime(True, None),
        "llama.cpp": _runtime(not obstacle, obstacle or architecture.stock_caveat()),
    }
    try:
        with notices():
            Tokenizer(weights)
    except Error:
        runtimes = _refused("it cannot read the file's tokenizer")
    kept = graph if graph.is_causal else Graph((), ())  # from one step to the next
    return {
        "layout": "native" if obstacle else "stock",
        "context": architecture.context,
        "active_parameters": parameters - _unchosen(graph),
        "cache_bytes_per_token": kept.state_bytes(1) - kept.state_bytes(0),
        "recurrent_state_bytes": kept.state_bytes(0),
        "cache_bytes": kept.state_bytes(architecture.context),
        "embedder": described,
        "runtimes": runtimes,
    }


def _unchosen(graph: Graph) -> int:
    """The parameters of the experts that a token passes by."""
    return sum(
        math.prod(tensor.shape[1:]) * (op.count - op.chosen)
        for op in graph.ops
        if isinstance(op, ops.Experts)
        for tensor in op.tensors().values()
    )


def _refused(reason: str) -> dict[str, Any]:
    unknown = _runtime(None, "ggufsmith can tell only for files that it runs itself")
    return {"ggufsmith": _runtime(False, reason), "llama.cpp": unknown}


def _runtime(runs: bool | None, note: str | None) -> dict[str, Any]:
    return {"runs": runs, "note": note}


def _plain(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        if len(value) > _MOST_ITEMS:
            return {"length": len(value), "first": _plain(value[:4])}
        return [_plain(item) for item in value]
    if isinstance(value, np.floating):  # str gives 1e-05 where float gives 9.999999747378752e-06
        return float(str(value)) if np.isfinite(value) else str(value)
    return value.item() if isinstance(value, np.generic) else value
