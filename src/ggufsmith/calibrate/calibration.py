"""`--calibrate`: measures a model on a text, to choose its tensors' types and to round them."""

import hashlib
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ggufsmith import arch
from ggufsmith.calibrate import OWN_TEXT
from ggufsmith.calibrate.allocation import Losses, smaller_types
from ggufsmith.calibrate.curvature import Curvature
from ggufsmith.calibrate.fused import multiplied_as, rejoined
from ggufsmith.calibrate.hardware import Hardware
from ggufsmith.calibrate.saved import saved_bytes, saved_work
from ggufsmith.calibrate.stacks import TensorRounder
from ggufsmith.calibrate.sweep import Sweep, scratch_bytes
from ggufsmith.calibrate.tables import table_losses
from ggufsmith.calibrate.texts import DEFAULT_TOKENS, CalibrationText
from ggufsmith.container import Bytes, Tensor, TensorType, Weights
from ggufsmith.errors import listed, warn
from ggufsmith.files import StrPath, real_path
from ggufsmith.graph import Graph
from ggufsmith.outputs import nearest_folder
from ggufsmith.progress import Progress
from ggufsmith.quant.codec import refusing_out_of_range
from ggufsmith.quant.mixes import quantizable
from ggufsmith.runtime.backends import Placement
from ggufsmith.runtime.layerwise import widest_hidden

# Choosing types takes one number for each matrix, which a quarter of the text settles, or this.
_SIZING_TOKENS = 2048


class Calibration:
    """Making one checks the model and the text."""

    def __init__(
        self,
        weights: Weights,
        text: StrPath,
        tokens: int | None,
        effort: str,
        placement: Placement,
        output: Path,
    ) -> None:
        arch.refuse_embedder(weights, "--calibrate", "quantize it without")
        self._weights, self._layers = weights, arch.trace(weights).layers
        self._text = CalibrationText(weights, text, tokens, OWN_TEXT[effort])
        self._placement, self._output = placement, real_path(output)

    def scratch_bytes(self, output_bytes: int) -> int:
        """Beside the outputs, whose matrices are saved too until all are rounded."""
        whole = scratch_bytes(self._layers, int(np.prod(self._text.shape))) + output_bytes
        return max(0, whole - saved_bytes(self._folder()))

    @contextmanager
    def started(self, chooses_types: bool, progress: Progress) -> Iterator["Fitting"]:
        """The work is saved beside the output until the block ends."""
        text, hardware = self._text, Hardware(self._placement)
        means = version("ggufsmith"), self._placement.backend, self._placement.device
        key = _digest(_checksum(self._weights), means, text.shape, text.given.tobytes())
        with saved_work(self._folder(), key) as saved, hardware.computing():
            if "chunks" not in saved:
                writing = partial(progress, "Writing its own text")
                saved["chunks"] = text.chunks(hardware.placement, writing)
            clock = _Clock(progress)
            source, chunks = self._weights.source, saved["chunks"]
            sweep = Sweep(source, self._layers, chunks, text.held_out, hardware, saved, clock.add)
            fitting = Fitting(self._weights, sweep)
            clock.total = fitting.work(chooses_types)
            sweep.up()
            yield fitting

    def _folder(self) -> Path:
        """In the nearest folder that exists, since a refusal should leave no new one. A nearer
        one may have been made since."""
        output = self._output
        name = f".{output.name[:50]}.{_digest(output)[:8]}.calibration"
        begun = (folder / name for folder in output.parents if os.path.isdir(folder / name))  # noqa: PTH112
        return next(begun, nearest_folder(output.parent) / name)


class Fitting:
    """The passes down the layers: one to choose types, and one to round to all of them."""

    def __init__(self, weights: Weights, sweep: Sweep) -> None:
        self._weights, self._sweep, self._saved = weights, sweep, sweep.saved
        # The file's tensor, by each name that the sweep may know it or a part of it by.
        self._wholes = {name: t for t in weights.tensors.values() for name in multiplied_as(t)}
        self._numbers = {name: number for number, name in enumerate(self._wholes)}
        count, length = sweep.chunks.shape
        self._sizing_chunks = sweep.held_out + max(_SIZING_TOKENS // length, count // 4)

    def work(self, chooses_types: bool) -> int:
        sweep = self._sweep
        sizing = sweep.work_down("sizing", self._sizing_chunks) * chooses_types
        return sweep.work_up() + sizing + sweep.work_down("rounding", len(sweep.chunks))

    def losses(self) -> Losses:
        for tensor, curvatures in self._down("sizing", self._sizing_chunks):
            with refusing_out_of_range(self._weights, tensor):
                rounding = TensorRounder(curvatures).losses(smaller_types(tensor))
            self._saved[self._name(tensor.name, "losses")] = np.array(
                [
                    loss + sum(curvature.input_loss(type) for curvature in curvatures)
                    for type, loss in (rounding | {tensor.type: 0.0}).items()
                ]
            )
            del curvatures  # before the next layer's are made
        losses = {
            name: dict(zip([*smaller_types(t), t.type], np.sum(parts, 0).tolist(), strict=True))
            for name, t in self._weights.tensors.items()
            if (parts := self._found(t, "losses"))
        }
        for table, costs in self._sweep.table_costs("sizing").items():
            if quantizable(table):
                with refusing_out_of_range(self._weights, table):
                    losses[table.name] = table_losses(table, costs, self._sweep.chunks)
        return losses

    def encode(
        self, files: Collection[Mapping[str, TensorType]]
    ) -> Iterator[tuple[str, TensorType, Bytes]]:
        """Each matrix in every block type that a file gives it. All are rounded by the return."""
        wanted = {
            tensor: sorted({t for f in files if (t := f[name]).quantized} - {tensor.type}, key=str)
            for name, tensor in self._weights.tensors.items()
        }
        self._start_over_unless(_digest(*wanted.values()))
        for tensor, curvatures in self._down("rounding", len(self._sweep.chunks)):
            with refusing_out_of_range(self._weights, tensor):
                self._round(tensor, curvatures, wanted[self._wholes[tensor.name]])
            del curvatures
        if unfitted := [t.name for t in wanted if self._found(t, "unfitted")]:
            warn(
                f"the fit did not hold on held-out text for {listed(unfitted, 2)}, so there the "
                "file is rounded as with --imatrix; a longer or more varied text may do better"
            )
        return (
            (tensor.name, type, rejoined(tensor, parts))
            for tensor, types in wanted.items()
            for type in types
            if (parts := self._found(tensor, type.name))
        )

    def _round(self, tensor: Tensor, curvatures: list[Curvature], types: list[TensorType]) -> None:
        if not types:
            return
        rounder = TensorRounder(curvatures)
        for type in types:
            if not (fitted := rounder.helps(type)):
                self._saved[self._name(tensor.name, "unfitted")] = np.empty(0)
            self._saved[self._name(tensor.name, type.name)] = rounder.encode(type, fitted)

    def _start_over_unless(self, types: str) -> None:
        """A saved pass that rounded to other types is of no use."""
        if "types" in self._saved and self._saved["types"] != types:
            done = self._sweep.work_down("rounding", len(self._sweep.chunks))
            self._saved.discard("rounding-*")
            self._sweep.advance(done - self._sweep.work_down("rounding", len(self._sweep.chunks)))
        self._saved["types"] = np.array(types)

    def _down(self, name: str, count: int) -> Iterator[tuple[Tensor, list[Curvature]]]:
        return filter(lambda found: quantizable(found[0]), self._sweep.down(name, count))

    def _found(self, tensor: Tensor, what: str) -> list[np.ndarray]:
        """What is saved for each part of a file's tensor."""
        names = (self._name(part, what) for part in multiplied_as(tensor))
        return [self._saved[name] for name in names if name in self._saved]

    def _name(self, tensor: str, what: str) -> str:
        """A tensor's own name is a stranger's text, and no name for a file."""
        stage = "sizing" if what == "losses" else "rounding"
        return f"{stage}-{self._numbers[tensor]}-{what}"


class _Clock:
    """One bar for all the passes, so that the time left is that of the whole."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._done, self.total = progress, 0, 0

    def add(self, work: int) -> None:
        """Negative work is more to do."""
        self._done, self.total = self._done + max(0, work), self.total - min(0, work)
        self._progress("Calibrating", self._done, max(self._done, self.total))


def calibration_memory(weights: Weights, tokens: int | None = None, effort: str = "normal") -> int:
    """Bytes at the peak, roughly: the hidden states, and the costliest layer's matrices."""

    def needs(layer: Graph) -> int:
        matrices = layer.matrices()
        # H of each matrix or expert, G where it is kept, and the weights twice.
        squares = sum(
            m.width**2 * len(m.matrices()) + m.rows**2 * (m.rows <= m.width) for m in matrices
        )
        held = 4 * squares + 2 * sum(matrix.nbytes for matrix in matrices)
        return held + 8 * 1024 * sum(op.out.width for op in layer.ops)

    layers, tokens = arch.trace(weights).layers, (tokens or DEFAULT_TOKENS) * (1 + OWN_TEXT[effort])
    return 16 * tokens * widest_hidden(layers) + max(needs(layer.graph()) for layer in layers)


def _checksum(weights: Weights) -> int:
    """Of all that decides what the model computes and writes."""
    keys = {
        key: value.tobytes() if isinstance(value, np.ndarray) else value
        for key, value in weights.metadata.items()
        if not key.startswith("general.")
    }
    checksum = zlib.crc32(ascii(keys).encode())
    for tensor in weights.tensors.values():
        checksum = zlib.crc32(ascii((tensor.name, tensor.shape, tensor.type)).encode(), checksum)
        for start, stop in tensor.row_blocks(1 << 22):
            checksum = zlib.crc32(np.ascontiguousarray(tensor.read(start, stop)).data, checksum)
    return checksum


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
