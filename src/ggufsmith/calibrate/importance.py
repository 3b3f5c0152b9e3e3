"""Measures an importance matrix: the squares of each matrix's inputs, summed over a text."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith import arch
from ggufsmith.calibrate.imatrix import write_imatrix
from ggufsmith.checkpoint.sources import open_weights
from ggufsmith.container import Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath
from ggufsmith.inputs import protect, tracking_inputs
from ggufsmith.outputs import refuse_to_overwrite
from ggufsmith.progress import Progress, unwatched
from ggufsmith.runtime.backends import Indices, Placement, open_backend
from ggufsmith.runtime.chunks import read_chunks
from ggufsmith.runtime.layerwise import batches, groups


@tracking_inputs()
def calibrate(
    model: StrPath,
    text: StrPath,
    output: StrPath,
    context: int | None = None,
    chunks: int | None = None,
    force: bool = False,
    placement: Placement | None = None,
    progress: Progress = unwatched,
) -> None:
    """Write an importance matrix for a GGUF file or a checkpoint, in llama-imatrix's format."""
    protect([Path(model), Path(text)])
    refuse_to_overwrite(Path(output), force)  # before a download
    weights = open_weights(model)
    ids = read_chunks(weights, text, context, chunks)
    refuse_to_overwrite(Path(output), force)  # now that all the inputs are known
    sums = _summed_squares(weights, ids, placement or Placement(), progress)
    write_imatrix(output, sums, ids.size, len(ids), ids.shape[1], Path(text).name, force)


def _summed_squares(
    weights: Weights, chunks: Indices, placement: Placement, progress: Progress
) -> dict[str, NDArray[np.float64]]:
    sums: dict[str, NDArray[np.float64]] = {}
    work = list(product(groups(chunks), arch.trace(weights).layers))
    for done, (group, layer) in enumerate(work, 1):
        if layer.start is None:
            held = [batch for _, batch in batches(group)]
        matrices = layer.graph().matrices()
        # The logits are the costliest value of all, and nothing here needs them.
        results = [x for _, x in matrices] + ([] if layer.name == "head" else [layer.end])
        graph = layer.graph(list(dict.fromkeys(results)))
        with open_backend(graph, placement) as backend:
            for i, batch in enumerate(held):
                values = dict(zip(graph.results, backend.step(batch), strict=True))
                held[i] = replace(batch, hidden=values.get(layer.end))
                for matrix, x in matrices:
                    squares = np.einsum("ti,ti->i", values[x], values[x])
                    sums[matrix.name] = sums.get(matrix.name, 0) + squares.astype(np.float64)
        progress("Calibrating", done, len(work))
    for name, squares in sums.items():
        if not np.isfinite(squares).all():
            raise Error(
                f"the inputs of {name} are not finite", "convert it again", file=weights.source
            )
    return sums
