"""Logits straight from a back end, and files with something changed."""

from dataclasses import replace

import numpy as np

from ggufsmith import arch
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.writer import write_gguf
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.base import Batch

MOST_KL = 1e-4  # from transformers, for a file that is not quantized


def graph_logits(graph, ids, backend="numpy", step=None):
    """[len(ids), vocabulary], `step` tokens at a time."""
    step = step or len(ids)
    with open_backend(graph, Placement(backend, threads=1)) as opened:
        pieces = (Batch.whole(ids[at : at + step], at) for at in range(0, len(ids), step))
        batches = (replace(piece, text_lengths={0: len(ids)}) for piece in pieces)
        return np.concatenate([opened.step(batch)[0] for batch in batches])


def file_logits(path, ids, backend="numpy", step=None):
    return graph_logits(arch.trace(read_gguf(path)), ids, backend, step)


def altered(weights, keys=(), tensors=()):
    """With these keys and tensors set, or removed where the value is None."""

    def merged(old, new):
        return {name: x for name, x in {**old, **dict(new)}.items() if x is not None}

    return replace(
        weights, metadata=merged(weights.metadata, keys), tensors=merged(weights.tensors, tensors)
    )


def altered_file(path, source, keys=(), tensors=()):
    write_gguf(path, altered(read_gguf(source), keys, tensors))
    return path
