"""Measures every matrix's curvature: a pass up the layers, then one back down with gradients."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ggufsmith.calibrate.curvature import Curvature, curvatures_of, shrink
from ggufsmith.calibrate.gradients import Backward, MatrixUse
from ggufsmith.calibrate.hardware import Hardware
from ggufsmith.calibrate.saved import SavedWork
from ggufsmith.calibrate.tables import side_tables
from ggufsmith.container import BF16, Floats, Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import Layer, Value
from ggufsmith.graph.ops import Embed, Experts, Input
from ggufsmith.quant.codec import OutOfRange, decode, encode
from ggufsmith.runtime.backends import Batch, Indices
from ggufsmith.runtime.layerwise import apart, batches, total_width, widest_hidden

_HEAD_TOKENS = 256  # at once; a row of logits can take a megabyte
# How long a layer takes for a token on the way down, if that on the way up is 1. Factoring and
# rounding take as long as so many more tokens.
_DOWN, _ROUNDING_TOKENS = 3, 2000


@dataclass(frozen=True)
class Sweep:
    """Each finished layer is saved, and is not done again."""

    source: str
    layers: list[Layer]
    chunks: Indices
    held_out: int  # the first so many chunks
    hardware: Hardware
    saved: SavedWork
    advance: Callable[[int], None]  # by this much of the work

    def work_up(self) -> int:
        """What is left to do, in multiply-adds or so."""
        left = (layer for layer in self.layers[:-1] if layer.name not in self.saved)
        return self.chunks.size * sum(map(_work, left))

    def work_down(self, name: str, count: int) -> int:
        tokens = self.chunks[:count].size + _ROUNDING_TOKENS
        return _DOWN * tokens * sum(_work(self.layers[index]) for index in self._left(name))

    def up(self) -> None:
        """Saves what each layer makes for later ones, in BF16."""
        for index, layer in enumerate(self.layers[:-1]):
            if layer.name in self.saved:
                continue
            made = _made(layer)
            stored = np.empty((self.chunks.size, BF16.row_bytes(total_width(made))), np.uint8)
            with self.hardware.open(layer.graph(made)) as backend:
                for rows, batch in batches(self.chunks, self._input(index, self.chunks.size)):
                    try:
                        stored[rows] = encode(np.hstack(backend.step(batch)), BF16)
                    except OutOfRange as error:
                        raise self._damaged() from error
                    self.advance(len(batch.tokens) * _work(layer))
            self.saved[layer.name] = stored

    def down(self, name: str, count: int) -> Iterator[tuple[Tensor, list[Curvature]]]:
        """Each matrix or stack once, from the last layer to the first, on the first `count` chunks.

        `name` is that of this pass. A layer is finished when the caller asks for what follows it.
        """
        chunks, left = self.chunks[:count], self._left(name)
        tokens = chunks[self.held_out :].size
        uses = Counter(tensor for index in left for tensor in _matrices(self.layers[index]))
        pending: dict[Tensor, list[Curvature]] = {}  # a tied head waits for its use as embedding
        for index in left:
            layer, is_head = self.layers[index], index == len(self.layers) - 1
            for tensor in _matrices(layer):
                pending[tensor] = pending.get(tensor) or curvatures_of(tensor, tokens)
            gradient = None if is_head else self.saved[f"{name}-gradient-{index + 1}"]
            squares = {table: np.zeros(table.width, np.float32) for table in side_tables(layer)}
            with np.errstate(all="ignore"):
                gradient = self._backward(index, chunks, gradient, pending, squares)
            if not all(curvature.finite for own in pending.values() for curvature in own):
                raise self._damaged()
            for number, summed in enumerate(squares.values()):
                self.saved[f"{name}-table-{index}-{number}"] = summed / chunks.size
            for op in (op for op in layer.ops if isinstance(op, Experts)):
                for stack in op.matrices():
                    shrink(pending[stack], same_inputs=stack is not op.down)
            uses.subtract(_matrices(layer))
            for tensor in [tensor for tensor in pending if not uses[tensor]]:
                yield tensor, pending.pop(tensor)
            self.saved[f"{name}-gradient-{index}"] = gradient
            self.saved.discard(f"{name}-gradient-{index + 1}")
            self.advance(_DOWN * _ROUNDING_TOKENS * _work(layer))

    def table_costs(self, name: str) -> dict[Tensor, Floats]:
        """After a pass down: the mean squared gradient of each column of each side table."""
        costs: dict[Tensor, Floats] = {}
        for index, layer in enumerate(self.layers):
            for number, table in enumerate(side_tables(layer)):
                costs[table] = self.saved[f"{name}-table-{index}-{number}"] + costs.get(table, 0)
        return costs

    def _left(self, name: str) -> list[int]:
        """The layers that a pass down has yet to do, and the head again if it is tied to one."""
        indices = range(len(self.layers))
        first = next((i for i in indices if f"{name}-gradient-{i}" in self.saved), len(indices))
        needed = {tensor for layer in self.layers[:first] for tensor in _matrices(layer)}
        again = first < len(indices) and not needed.isdisjoint(_matrices(self.layers[-1]))
        return [indices[-1]] * again + [*reversed(range(first))]

    def _damaged(self) -> Error:
        self.saved.discard("*")
        way_out = "the model is damaged, so fetch it again"
        return Error("its activations are not finite", way_out, file=self.source)

    def _input(self, index: int, tokens: int) -> Floats | None:
        """Each of the layer's inputs comes from the last layer before it that saved it."""
        if not index:
            return None
        inputs = self.layers[index].inputs
        hidden = np.empty((tokens, total_width(inputs)), np.float32)
        missing = apart(inputs, hidden)
        for layer in reversed(self.layers[:index]):
            if wanted := missing.keys() & (made := _made(layer)):
                found = apart(made, decode(self.saved[layer.name][:tokens], BF16))
                for x in wanted:
                    missing.pop(x)[:] = found[x]
        return hidden

    def _backward(
        self,
        index: int,
        chunks: Indices,
        gradient: Floats | None,
        curvatures: dict[Tensor, list[Curvature]],
        squares: dict[Tensor, Floats],
    ) -> Floats:
        """From the gradients of the layer's outputs, those of its inputs; both side by side."""

        def add(use: MatrixUse) -> None:
            curvature = curvatures[use.tensor][use.expert]
            curvature.add_product(use.x, use.gradient, use.x_gradient, held_out)

        layer, hidden = self.layers[index], self._input(index, chunks.size)
        graph = layer.graph([op.out for op in layer.graph().ops])
        backward, random = Backward(graph, add), np.random.default_rng(0)
        with self.hardware.open(graph) as backend:
            for rows, batch in self._batches(layer, chunks, hidden):
                held_out = rows.start < chunks[: self.held_out].size
                values = dict(zip(graph.results, backend.step(batch), strict=True))
                last = _probe(values[layer.end], random) if gradient is None else gradient[rows]
                for op, own in backward.run(values, apart(layer.outputs, last), batch):
                    if isinstance(op, Embed) and op.table in squares:
                        squares[op.table] += np.einsum("ti,ti->i", own, own)
                    elif isinstance(op, Embed):
                        curvatures[op.table][0].add_lookup(own, held_out)
                    elif hidden is not None and isinstance(op, Input):
                        hidden[rows, op.start : op.start + op.out.width] = own
                self.advance(_DOWN * len(batch.tokens) * _work(layer))
        return np.empty(0, np.float32) if hidden is None else hidden

    def _batches(
        self, layer: Layer, chunks: Indices, hidden: Floats | None
    ) -> Iterator[tuple[slice, Batch]]:
        """None has both held-out tokens and others."""
        first = 0
        for part in np.split(chunks, [self.held_out]):
            own = None if hidden is None else hidden[first:]
            # The head treats each token alone, so its batches may be shorter than a chunk.
            is_head = layer.name == "head"
            pieces = (part.reshape(-1, 1), own, _HEAD_TOKENS) if is_head else (part, own)
            for rows, batch in batches(*pieces):
                yield slice(first + rows.start, first + rows.stop), batch
            first += part.size


def scratch_bytes(layers: list[Layer], tokens: int) -> int:
    """Each layer's result, and two gradients."""
    results = sum(BF16.row_bytes(total_width(_made(layer))) for layer in layers[:-1])
    return tokens * (results + 8 * widest_hidden(layers))


def _made(layer: Layer) -> list[Value]:
    """Its outputs, less those that it only hands on."""
    return [layer.end, *(x for x in layer.outputs[1:] if x not in layer.inputs)]


def _work(layer: Layer) -> int:
    return sum(op.work(0) for op in layer.ops)


def _matrices(layer: Layer) -> list[Tensor]:
    lookups = [] if layer.inputs else layer.graph().sources
    tables = [op.table for op in lookups if isinstance(op, Embed)]
    return tables + [matrix for op in layer.ops for matrix in op.matrices()]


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
