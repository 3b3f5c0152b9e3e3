"""Measures every matrix's curvature: a pass up the layers, then one back down with gradients."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ggufsmith.calibrate.curvature import Curvature, curvatures_of, shrink
from ggufsmith.calibrate.gradients import Backward, MatrixUse
from ggufsmith.container import BF16, Floats, Tensor
from ggufsmith.errors import Error
from ggufsmith.files import refusing_os_errors
from ggufsmith.graph import Layer
from ggufsmith.graph.ops import Embed, Experts
from ggufsmith.progress import PhaseProgress
from ggufsmith.quant.codec import OutOfRange, decode, encode
from ggufsmith.runtime.backends import Indices, Placement, open_backend
from ggufsmith.runtime.layerwise import batches, run_layer

_HEAD_TOKENS = 256  # at once; a row of logits can take a megabyte


def sweep(
    source: str,
    layers: list[Layer],
    chunks: Indices,
    placement: Placement,
    scratch: Path,
    progress: PhaseProgress,
) -> Iterator[tuple[Tensor, list[Curvature]]]:
    """Each matrix or stack once, from the last layer to the first.

    Meanwhile the layers' inputs wait in a nameless file in the folder `scratch`, in BF16.
    """
    uses = Counter(tensor for layer in layers for tensor in _matrices(layer))
    pending: dict[Tensor, list[Curvature]] = {}  # a tied head waits for its use as the embedding
    work = 4 * len(layers)  # a layer takes three times as long on the way down
    damaged = Error(
        "its activations are not finite", "the model is damaged, so fetch it again", file=source
    )
    with refusing_os_errors(scratch, "write"), tempfile.TemporaryFile(dir=scratch) as file:
        hidden = gradient = None
        for done, layer in enumerate(layers[:-1], 1):
            hidden = run_layer(layer, chunks, hidden, placement)
            try:
                file.write(encode(hidden, BF16).data)
            except OutOfRange as error:
                raise damaged from error
            progress(done, work)
        for done, layer in enumerate(reversed(layers), 1):
            hidden = _pop(file, chunks.size, layer.start.width) if layer.start else None
            for tensor in _matrices(layer):
                pending.setdefault(tensor, curvatures_of(tensor, chunks.size))
            with np.errstate(all="ignore"):
                gradient = _backward(layer, chunks, hidden, gradient, placement, pending)
            if not all(curvature.finite for own in pending.values() for curvature in own):
                raise damaged
            for op in (op for op in layer.ops if isinstance(op, Experts)):
                for stack in op.matrices():
                    shrink(pending[stack], same_inputs=stack is not op.down)
            uses.subtract(_matrices(layer))
            for tensor in [tensor for tensor in pending if not uses[tensor]]:
                yield tensor, pending.pop(tensor)
            progress(len(layers) + 3 * done, work)


def scratch_bytes(layers: list[Layer], tokens: int) -> int:
    return tokens * sum(BF16.row_bytes(layer.end.width) for layer in layers[:-1])


def _matrices(layer: Layer) -> list[Tensor]:
    tables = [op.table for op in layer.ops if isinstance(op, Embed)]
    return tables + [matrix for op in layer.ops for matrix in op.matrices()]


def _pop(file: BinaryIO, tokens: int, width: int) -> Floats:
    start = file.seek(-tokens * BF16.row_bytes(width), 2)
    stored = np.frombuffer(file.read(), np.uint8)
    file.truncate(start)
    return decode(stored.reshape(tokens, -1), BF16)


def _backward(
    layer: Layer,
    chunks: Indices,
    hidden: Floats | None,
    gradient: Floats | None,
    placement: Placement,
    curvatures: dict[Tensor, list[Curvature]],
) -> Floats | None:
    """From the gradient at the layer's end, that at its start, written over `hidden`."""

    def add(use: MatrixUse) -> None:
        curvatures[use.tensor][use.expert].add_product(use.x, use.gradient, use.x_gradient)

    graph = layer.graph([op.out for op in layer.graph().ops])
    backward, random = Backward(graph, add), np.random.default_rng(0)
    is_head = layer.name == "head"
    # The head treats each token alone, so its batches may be shorter than a chunk.
    pieces = (chunks.reshape(-1, 1), hidden, _HEAD_TOKENS) if is_head else (chunks, hidden)
    with open_backend(graph, placement) as backend:
        for rows, batch in batches(*pieces):
            values = dict(zip(graph.results, backend.step(batch), strict=True))
            last = _probe(values[layer.end], random) if gradient is None else gradient[rows]
            for op, own in backward.run(values, last, batch):
                if isinstance(op, Embed):
                    curvatures[op.table][0].add_lookup(own)
                elif hidden is not None and op.out is layer.start:
                    hidden[rows] = own
    return hidden


def _probe(logits: Floats, random: np.random.Generator) -> Floats:
    """A random gradient for each row of logits, whose covariance is the Hessian of KL there.

    That is diag(p) - p p'. Sampling a token would do too, but with far more noise.
    """
    roots = np.exp(np.maximum(0.5 * (logits - logits.max(-1, keepdims=True)), -20))
    roots /= np.sqrt(np.vecdot(roots, roots))[:, None]
    bits = np.unpackbits(np.frombuffer(random.bytes(logits.size // 8 + 1), np.uint8))
    signs = (2 * bits[: logits.size].view(np.int8) - 1).reshape(logits.shape).astype(np.float32)
    signs -= roots * np.vecdot(roots, signs)[:, None]
    probe: Floats = roots * signs
    return probe
