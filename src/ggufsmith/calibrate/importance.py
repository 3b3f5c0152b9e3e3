"""Measures an importance matrix: the squares of each matrix's inputs, summed over a text."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith import arch
from ggufsmith.calibrate.fused import multiplied_as
from ggufsmith.calibrate.imatrix import write_imatrix
from ggufsmith.checkpoint.sources import open_weights
from ggufsmith.container import Floats, Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath
from ggufsmith.graph import ops
from ggufsmith.inputs import protect, tracking_inputs
from ggufsmith.outputs import refuse_to_overwrite
from ggufsmith.progress import Progress, unwatched
from ggufsmith.runtime.backends import Indices, Placement, open_backend
from ggufsmith.runtime.backends.numpy import visits
from ggufsmith.runtime.chunks import read_chunks
from ggufsmith.runtime.layerwise import batches, groups

Totals = dict[str, NDArray[np.float64]]  # by tensor name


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
    arch.refuse_embedder(weights, "calibration", "quantize it without")
    ids = read_chunks(weights, text, context, chunks, adjustable=True)
    refuse_to_overwrite(Path(output), force)  # now that all the inputs are known
    sums, counts = _summed_squares(weights, ids, placement or Placement(), progress)
    write_imatrix(output, sums, counts, len(ids), ids.shape[1], Path(text).name, force)


def _summed_squares(
    weights: Weights, chunks: Indices, placement: Placement, progress: Progress
) -> tuple[Totals, Totals]:
    """Those sums, and the tokens in each, under the names that the model's file has."""
    sums: Totals = {}
    counts: Totals = {}
    work = list(product(groups(chunks), arch.trace(weights).layers))
    for done, (group, layer) in enumerate(work, 1):
        if layer.start is None:
            held = [batch for _, batch in batches(group)]
        products = [op for op in layer.ops if isinstance(op, ops.Linear | ops.Experts)]
        products = [op for op in products if not _is_slice(op, weights)]
        for matrix in (matrix for op in products for matrix in op.matrices()):
            sums.setdefault(matrix.name, np.zeros((*matrix.shape[:-2], matrix.width)))
            counts.setdefault(matrix.name, np.zeros((*matrix.shape[:-2], 1)))
        # The logits are the costliest value of all, and nothing here needs them.
        results = [x for op in products for x in op.operands().values()]
        results += [] if layer.name == "head" else layer.outputs
        graph = layer.graph(list(dict.fromkeys(results)))
        with open_backend(graph, placement) as backend:
            for i, batch in enumerate(held):
                values = dict(zip(graph.results, backend.step(batch), strict=True))
                if layer.name != "head":
                    held[i] = replace(batch, hidden=np.hstack([values[x] for x in layer.outputs]))
                for name, expert, x in (use for op in products for use in _inputs(op, values)):
                    sums[name].reshape(-1, x.shape[1])[expert] += np.einsum("ti,ti->i", x, x)
                    counts[name][expert] += len(x)
        progress("Calibrating", done, len(work))
    for name, squares in sums.items():
        if not np.isfinite(squares).all():
            raise Error(
                f"the inputs of {name} are not finite", "convert it again", file=weights.source
            )
    # The halves of a fused stack have the same inputs.
    firsts = {name: multiplied_as(tensor)[0] for name, tensor in weights.tensors.items()}
    firsts = {name: first for name, first in firsts.items() if first in sums}
    return {n: sums[x] for n, x in firsts.items()}, {n: counts[x] for n, x in firsts.items()}


def _is_slice(op: ops.Linear | ops.Experts, weights: Weights) -> bool:
    """Of a matrix that the layers share out, which no file quantizes and llama-imatrix skips."""
    return isinstance(op, ops.Linear) and op.weight.rows < weights.tensors[op.weight.name].rows


def _inputs(
    op: ops.Linear | ops.Experts, values: Mapping[ops.Value, Floats]
) -> Iterator[tuple[str, int, Floats]]:
    """A tensor's name, which of its matrices, and the rows that this one multiplies."""
    if isinstance(op, ops.Linear):
        yield op.weight.name, 0, values[op.x]
        return
    for visit in visits(op, values):
        for own in (own for own in visit.ops if isinstance(own, ops.Linear)):
            yield own.weight.name, visit.expert, visit.values[own.x]
