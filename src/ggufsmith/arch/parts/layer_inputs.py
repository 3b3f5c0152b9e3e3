"""An input of its own for each layer, made of a second embedding and a projection of the first."""

from collections.abc import Iterator

from ggufsmith.arch.base import Part
from ggufsmith.arch.parts.leaves import Projection, RmsNorm
from ggufsmith.arch.table import VOCABULARY, Row
from ggufsmith.graph import Tracer, Value, ops

_TABLE, _PROJECTION = "per_layer_token_embd", "per_layer_model_proj"
_NORM = "per_layer_proj_norm"


class LayerInputs(Part):
    """What all layers' inputs are made of. It follows the embedding, and leaves that as it is."""

    layers: int
    width: int
    input_width: int

    def rows(self) -> Iterator[Row]:
        total = self.layers * self.input_width
        yield Row(f"{_TABLE}.weight", "model.embed_tokens_per_layer.weight", (VOCABULARY, total))
        source = "model.per_layer_model_projection"
        yield from Projection(_PROJECTION, source, (total, self.width)).rows()
        yield Row(f"{_NORM}.weight", "model.per_layer_projection_norm.weight", (self.input_width,))

    def forward(self, g: Tracer, x: Value) -> Value:
        g.kept[_PROJECTION], g.kept[_TABLE] = x, g.embed(_TABLE)
        return x


class LayerInput(Part):
    """One layer's, gated by x. The layer makes it by itself, and so only for the rows it has."""

    inputs: LayerInputs
    layer: int
    activation: ops.Activation
    epsilon: float

    def rows(self) -> Iterator[Row]:
        d, own = self.inputs.width, self.inputs.input_width
        yield from Projection("inp_gate", "per_layer_input_gate", (own, d)).rows()
        yield from Projection("proj", "per_layer_projection", (d, own)).rows()
        yield from self._norm.rows()

    def forward(self, g: Tracer, x: Value) -> Value:
        width = self.inputs.input_width
        first = self.layer * width
        projected = g.linear_rows(g.kept[_PROJECTION], _PROJECTION, first, width)
        # Dividing by the root of x's width before the norm comes to this larger epsilon.
        epsilon, weight = self.epsilon * x.width, g.tensors[f"{_NORM}.weight"]
        normed = g.record(ops.Norm(Value(width), projected, "rms", epsilon, width, weight, None))
        looked_up = g.record(ops.Columns(Value(width), g.kept[_TABLE], first))
        own = g.scale(g.add(normed, g.scale(looked_up, width**0.5)), 0.5**0.5)
        gated = g.activate(g.linear(x, "inp_gate"), self.activation, times=own)
        return self._norm.forward(g, g.linear(gated, "proj"))

    @property
    def _norm(self) -> RmsNorm:
        return RmsNorm("post_norm", "post_per_layer_input_norm", self.inputs.width, self.epsilon)
