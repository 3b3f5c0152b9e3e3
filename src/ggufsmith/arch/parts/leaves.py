"""Parts of one weight each. Their names and sources leave ".weight" out."""

from dataclasses import replace
from typing import Literal

from ggufsmith.arch.base import Part
from ggufsmith.arch.table import VOCABULARY, Row, Sources, Transform, filled
from ggufsmith.graph import Tracer, Value

# A bool says whether the checkpoint has one, and lets a file have one or not.
Bias = bool | Literal["always", "never"]


class Projection(Part):
    name: str
    source: Sources
    shape: tuple[int, int]  # outputs, inputs
    transform: Transform | None = None  # of the bias too
    bias: Bias = "never"

    def rows(self) -> list[Row]:
        return _rows(self.name, self.source, self.shape, self.transform, self.bias)

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.linear(x, self.name)


class RmsNorm(Part):
    name: str
    source: str
    width: int  # if less than the input's, each head is normalised by itself
    epsilon: float
    transform: Transform | None = None

    def rows(self) -> list[Row]:
        return _rows(self.name, self.source, (self.width,), self.transform)

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.norm(x, self.name, "rms", self.epsilon)


class LayerNorm(Part):
    name: str
    source: str
    width: int
    epsilon: float
    affine: bool = True  # the checkpoint has its weight and bias; a file always does

    def rows(self) -> list[Row]:
        weight, bias = rows = _rows(self.name, self.source, (self.width,), None, "always")
        neutral = [filled(weight.name, weight.shape, 1), filled(bias.name, bias.shape, 0)]
        return rows if self.affine else neutral

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.norm(x, self.name, "layer", self.epsilon)


class LayerScalar(Part):
    """One number that multiplies a layer's result, if the file has it."""

    source: str

    def rows(self) -> list[Row]:
        return [Row("layer_output_scale.weight", self.source, (1,), when=True)]

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.scale_by(x, "layer_output_scale.weight")


class Embedding(Part):
    """A model's first part, which starts from the tokens and not from x."""

    source: Sources
    width: int
    transform: Transform | None = None

    def rows(self) -> list[Row]:
        return _rows("token_embd", self.source, (VOCABULARY, self.width), self.transform)

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.embed("token_embd")


class Positions(Part):
    """Adds a learned row for each position."""

    source: str
    shape: tuple[int, int]  # context, width
    transform: Transform | None = None

    def rows(self) -> list[Row]:
        return _rows("position_embd", self.source, self.shape, self.transform)

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.add(x, g.embed("position_embd", "position"))


class Head(Part):
    """The logits, from the embedding if the file has no head of its own."""

    source: Sources
    width: int
    tied: bool | None  # None: every file has a head of its own
    transform: Transform | None = None
    softcap: float | None = None
    bias: Bias = "never"

    def rows(self) -> list[Row]:
        shape = VOCABULARY, self.width
        row, *bias = _rows("output", self.source, shape, self.transform, self.bias)
        return [row if self.tied is None else replace(row, when=not self.tied), *bias]

    def forward(self, g: Tracer, x: Value) -> Value:
        return g.softcap(g.linear(x, "output", "token_embd"), self.softcap)


def _rows(
    name: str,
    source: Sources,
    shape: tuple[int, ...],
    transform: Transform | None,
    bias: Bias = "never",
) -> list[Row]:
    sources = [source] if isinstance(source, str) else source
    weights, biases = (tuple(x + kind for x in sources) for kind in (".weight", ".bias"))
    rows = [Row(name + ".weight", weights, shape, transform)]
    if bias != "never":
        when = None if bias == "always" else bias
        rows.append(Row(name + ".bias", biases, shape[:1], transform, when))
    return rows
