"""Parts with no weights of their own, most of which join others."""

from collections.abc import Iterable, Iterator, Sequence

from ggufsmith.arch.base import Part
from ggufsmith.arch.table import Row
from ggufsmith.graph import Tracer, Value


class Chain(Part):
    """One part after another. A bare row is a tensor that another part reads if a file has it."""

    items: Sequence[Part | Row]

    def rows(self) -> Iterator[Row]:
        for item in self.items:
            yield from item.rows() if isinstance(item, Part) else [item]

    def forward(self, g: Tracer, x: Value) -> Value:
        for item in self.items:
            x = item.forward(g, x) if isinstance(item, Part) else x
        return x


class Residual(Chain):
    """x + chain(x)."""

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.add(x, super().forward(g, x))


class Parallel(Part):
    """x plus each branch of one norm(x)."""

    norm: Part
    branches: Sequence[Part]

    def rows(self) -> Iterator[Row]:
        return Chain([self.norm, *self.branches]).rows()

    def forward(self, g: Tracer, x: Value) -> Value:
        normed = self.norm.forward(g, x)
        for branch in self.branches:
            x = g.add(x, branch.forward(g, normed))
        return x


class Sum(Part):
    """Of two branches of one x."""

    first: Part
    second: Part

    def rows(self) -> Iterator[Row]:
        return Chain([self.first, self.second]).rows()

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.add(self.first.forward(g, x), self.second.forward(g, x))


class Scaled(Part):
    factor: float

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.scale(x, self.factor)


class Decoder(Part):
    """A whole model. It names and taps the layers."""

    embedding: Sequence[Part | Row]
    layers: Sequence[Sequence[Part | Row]]
    head: Sequence[Part | Row]
    source: str = "model.layers"  # in the checkpoint, before a layer's number
    # Tensors are written in the parts' order, but for these, which lead their layer or the file.
    first: Sequence[str] = ()

    def rows(self) -> list[Row]:
        rows = list(Chain(self.embedding).rows())
        for i, layer in enumerate(self.layers):
            own = self._ordered(Chain(layer).rows())
            rows += (row.under(f"blk.{i}.", f"{self.source}.{i}.") for row in own)
        return self._ordered([*rows, *Chain(self.head).rows()])

    def forward(self, g: Tracer, x: Value) -> Value:
        x = g.tap("embedding", Chain(self.embedding).forward(g, x))
        for i, layer in enumerate(self.layers):
            g.scope = f"blk.{i}."
            x = g.tap(f"blk.{i}", Chain(layer).forward(g, x))
        g.scope = ""
        return Chain(self.head).forward(g, x)

    def _ordered(self, rows: Iterable[Row]) -> list[Row]:
        ranks = {name: rank for rank, name in enumerate(self.first)}
        return sorted(rows, key=lambda row: ranks.get(row.name.rpartition(".")[0], len(ranks)))
