"""A feed-forward, gated or plain."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field

from ggufsmith.arch.base import Part, Sizes
from ggufsmith.arch.parts.leaves import Bias, Projection
from ggufsmith.arch.parts.structure import Chain
from ggufsmith.arch.table import Row, Sources, Transform
from ggufsmith.graph import Tracer
from ggufsmith.graph.ops import Activation, Value

_USUAL = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}


class FeedForward(Part):
    sizes: Sizes
    activation: Activation
    # By GGUF name: ffn_up and ffn_down, and first ffn_gate if it is gated.
    sources: Mapping[str, Sources] = field(default_factory=_USUAL.copy)
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    bias: Bias = False
    inner: Sequence[Part] = ()  # between the activation and ffn_down
    fused: bool = False  # ffn_up has the gate's outputs, and then its own
    suffix: str = ""  # of each GGUF name

    def rows(self) -> Iterator[Row]:
        width, hidden = self.sizes.width, self.sizes.ffn_width
        for name, source in self.sources.items():
            if name == "ffn_down":
                yield from Chain(self.inner).rows()
            own = (width, hidden) if name == "ffn_down" else (hidden * (1 + self.fused), width)
            yield from Projection(
                name + self.suffix, source, own, self.transforms.get(name), self.bias
            ).rows()

    def forward(self, g: Tracer, x: Value) -> Value:
        def linear(x: Value, name: str) -> Value:
            return g.linear(x, name + self.suffix)

        if self.fused:
            gate, up = g.split(linear(x, "ffn_up"), *[self.sizes.ffn_width] * 2)
            x = g.activate(gate, self.activation, times=up)
        elif "ffn_gate" in self.sources:
            gate, up = linear(x, "ffn_gate"), linear(x, "ffn_up")
            x = g.activate(gate, self.activation, times=up)
        else:
            x = g.activate(linear(x, "ffn_up"), self.activation)
        return linear(Chain(self.inner).forward(g, x), "ffn_down")
