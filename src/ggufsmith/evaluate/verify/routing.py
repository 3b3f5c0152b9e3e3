"""Runs a layer with the experts that the reference chose.

The least rounding sends a token to another expert where two nearly tie, and what follows from that
would hide, or pass for, a fault. So the file's own scores are moved just far enough to choose as
the reference did, and how far that is counts as an error.
"""

from dataclasses import replace

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.graph import Layer, ops
from ggufsmith.runtime.backends import Indices, Placement
from ggufsmith.runtime.layerwise import run_layer


def run_as_routed(
    layer: Layer, chunks: Indices, hidden: Floats, placement: Placement, choices: Indices | None
) -> tuple[Floats, Floats]:
    """The outputs, and how far each token's scores were moved, against their spread.

    `choices` is [tokens of a chunk, chosen], or None for a layer without experts.
    """
    op = next((op for op in layer.ops if isinstance(op, ops.Experts)), None)
    if op is None or choices is None or choices.shape[1] != op.chosen or op.chosen == op.count:
        return run_layer(layer, chunks, hidden, placement), np.zeros(chunks.size, np.float32)
    scores = run_layer(replace(layer, outputs=(op.scores,)), chunks, hidden, placement)
    is_wanted = (choices[:, :, None] == np.arange(op.count)).any(1)
    moved = _moved(scores, np.tile(is_wanted, (len(chunks), 1)), op.chosen)
    routed = replace(layer, inputs=(*layer.inputs, op.scores))
    spread = np.maximum(scores.std(1), 1e-30)
    distance = np.sqrt(np.square(moved - scores).mean(1)) / spread
    return run_layer(routed, chunks, np.hstack([hidden, moved]), placement), distance


def _moved(scores: Floats, is_wanted: np.ndarray, chosen: int) -> Floats:
    border = np.sort(scores)[:, -chosen - 1 :][:, :2].mean(1, keepdims=True)
    above = np.nextafter(border, np.float32(np.inf))
    return np.where(is_wanted, np.maximum(scores, above), np.minimum(scores, border))
