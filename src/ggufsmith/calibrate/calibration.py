"""`--calibrate`: measures a model on a text, to choose its tensors' types and to round them."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ggufsmith import arch
from ggufsmith.calibrate import SELF
from ggufsmith.calibrate.allocation import Losses, smaller_types
from ggufsmith.calibrate.curvature import Curvature
from ggufsmith.calibrate.own_text import write_chunks
from ggufsmith.calibrate.products import using_threads
from ggufsmith.calibrate.rounding import encoded, summed_losses
from ggufsmith.calibrate.sweep import scratch_bytes, sweep
from ggufsmith.container import Bytes, Tensor, TensorType, Weights
from ggufsmith.errors import Error, warn
from ggufsmith.files import StrPath
from ggufsmith.graph import Graph
from ggufsmith.machine import thread_count
from ggufsmith.outputs import nearest_folder
from ggufsmith.progress import Progress
from ggufsmith.quant.codec import refusing_out_of_range
from ggufsmith.quant.mixes import quantizable
from ggufsmith.runtime.backends import Indices, Placement
from ggufsmith.runtime.chunks import chunk_length, read_chunks

DEFAULT_TOKENS = 16384
# Choosing types takes one number for each type of a matrix, which this many tokens settle.
_SIZING_TOKENS = 4096


class Calibration:
    """Making one checks the model and the text; its methods do the work."""

    def __init__(
        self,
        weights: Weights,
        text: StrPath,
        tokens: int | None,
        placement: Placement,
        scratch: Path,
        progress: Progress,
    ) -> None:
        """Meanwhile, the folder `scratch` holds a nameless file of `scratch_bytes`."""
        self._weights, self._layers = weights, arch.trace(weights).layers
        self._placement, self._progress = placement, progress
        self._scratch = nearest_folder(scratch)
        tokens = DEFAULT_TOKENS if tokens is None else tokens
        length = chunk_length(weights)
        if tokens < length:
            raise Error(f"cannot calibrate on {tokens} tokens", f"choose {length} or more")
        self._count, self._given = tokens // length, None
        if text != SELF:
            self._given = _spread(read_chunks(weights, text), self._count)
            self._count = len(self._given)
        if self._count < min(tokens, _SIZING_TOKENS) // length:
            warn(
                f"{text}: it has only {self._count * length:,} tokens in whole chunks; "
                f"{DEFAULT_TOKENS:,} or more of varied text make a better file"
            )
        self.scratch_bytes = scratch_bytes(self._layers, self._count * length)

    def losses(self) -> Losses:
        chunks = _spread(self._chunks, _SIZING_TOKENS // self._chunks.shape[1])
        losses = {}
        for tensor, curvatures in self._curvatures(chunks, "Choosing types"):
            with refusing_out_of_range(self._weights, tensor):
                rounding = summed_losses(curvatures, smaller_types(tensor))
            losses[tensor.name] = {
                type: loss + sum(curvature.input_loss(type) for curvature in curvatures)
                for type, loss in (rounding | {tensor.type: 0.0}).items()
            }
        return losses

    def encode(
        self, files: Collection[Mapping[str, TensorType]]
    ) -> Iterator[tuple[str, TensorType, Bytes]]:
        """Each matrix in every block type that one of the files gives it; the last layer first."""
        for tensor, curvatures in self._curvatures(self._chunks, "Calibrating"):
            wanted = {types[tensor.name] for types in files} - {tensor.type}
            blocks = sorted((type for type in wanted if type.quantized), key=str)
            with refusing_out_of_range(self._weights, tensor):
                for type, stored in encoded(curvatures, blocks):
                    yield tensor.name, type, stored

    @cached_property
    def _chunks(self) -> Indices:
        if self._given is not None:
            return self._given
        progress = partial(self._progress, "Writing its own text")
        return write_chunks(self._weights, self._count, self._placement, progress)

    def _curvatures(self, chunks: Indices, phase: str) -> Iterator[tuple[Tensor, list[Curvature]]]:
        with using_threads(thread_count(self._placement.threads)):
            progress = partial(self._progress, phase)
            found = sweep(
                self._weights.source, self._layers, chunks, self._placement, self._scratch, progress
            )
            yield from ((tensor, own) for tensor, own in found if quantizable(tensor))


def calibration_memory(weights: Weights, tokens: int | None = None) -> int:
    """Bytes at the peak, roughly: the hidden states, and the costliest layer's matrices."""

    def needs(layer: Graph) -> int:
        matrices = layer.matrices()
        # H and G of each matrix or H of each expert, and the weights; then two factors of the
        # widest, and scratch.
        squares = (m.width**2 * max(2, len(m.matrices())) for m in matrices)
        held = 4 * sum(squares) + 2 * sum(matrix.nbytes for matrix in matrices)
        values = 8 * 1024 * sum(op.out.width for op in layer.ops)
        return held + max(values, *(28 * matrix.width**2 for matrix in matrices), 0)

    layers = arch.trace(weights).layers
    hidden = 12 * (tokens or DEFAULT_TOKENS) * layers[0].end.width
    return hidden + max(needs(layer.graph()) for layer in layers)


def _spread(chunks: Indices, most: int) -> Indices:
    """From all parts of the text, which may be several texts end to end."""
    count = min(most, len(chunks))
    return chunks[(2 * np.arange(count) + 1) * len(chunks) // (2 * count)]
