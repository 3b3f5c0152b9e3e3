"""Measures an importance matrix: the squares of each matrix's inputs, summed over a text."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith import arch
from ggufsmith.container.weights import Weights
from ggufsmith.errors import Error
from ggufsmith.evaluate.chunks import read_chunks
from ggufsmith.evaluate.sources import open_weights
from ggufsmith.evaluate.stages import batches, groups, stages
from ggufsmith.files import StrPath, refuse_to_overwrite
from ggufsmith.graph.ops import Linear
from ggufsmith.progress import Progress, unwatched
from ggufsmith.quant.imatrix import write_imatrix
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.base import Indices


def calibrate(
    model: StrPath,
    text: StrPath,
    output: StrPath,
    *,
    context: int | None = None,
    chunks: int | None = None,
    force: bool = False,
    placement: Placement | None = None,
    progress: Progress = unwatched,
) -> None:
    """Write an importance matrix for a GGUF file or a checkpoint, in llama-imatrix's format."""
    refuse_to_overwrite(Path(output), force)
    if Path(output).resolve() in (Path(model).resolve(), Path(text).resolve()):
        raise Error("this is an input", "name another output with -o", file=output)
    weights = open_weights(model)
    ids = read_chunks(weights, text, context, chunks)
    sums = _summed_squares(weights, ids, placement or Placement(), progress)
    write_imatrix(output, sums, ids.size, len(ids), ids.shape[1], Path(text).name)


def _summed_squares(
    weights: Weights,
    chunks: Indices,
    placement: Placement,
    progress: Progress,
) -> dict[str, NDArray[np.float64]]:
    sums: dict[str, NDArray[np.float64]] = {}
    work = list(product(groups(chunks), stages(arch.trace(weights))))
    for done, (group, stage) in enumerate(work, 1):
        if stage.start is None:
            held = [batch for _, batch in batches(group)]
        linears = [op for op in stage.ops if isinstance(op, Linear)]
        # The logits are the costliest value of all, and nothing here needs them.
        results = [op.x for op in linears] + ([] if stage.is_head else [stage.end])
        graph = stage.returning(list(dict.fromkeys(results)))
        with open_backend(graph, placement) as backend:
            for i, batch in enumerate(held):
                values = dict(zip(graph.results, backend.step(batch), strict=True))
                held[i] = replace(batch, hidden=values.get(stage.end))
                for op in linears:
                    squares = np.einsum("ti,ti->i", values[op.x], values[op.x])
                    sums[op.weight.name] = sums.get(op.weight.name, 0) + squares.astype(np.float64)
        progress("Calibrating", done, len(work))
    for name, squares in sums.items():
        if not np.isfinite(squares).all():
            raise Error(
                f"the inputs of {name} are not finite", "convert it again", file=weights.source
            )
    return sums
