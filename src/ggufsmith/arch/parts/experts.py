"""A mixture of experts, in the place of a feed-forward."""

from collections.abc import Iterator, Sequence
from typing import Self

from ggufsmith.arch.base import Architecture, Departure, KeyGroup, Part, Sizes
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.feed_forward import FeedForward
from ggufsmith.arch.parts.leaves import Bias, Projection
from ggufsmith.arch.parts.structure import Chain
from ggufsmith.arch.table import Row, Transform
from ggufsmith.arch.transforms import alternate, half, in_f32, transposed, without_axis
from ggufsmith.graph import Tracer
from ggufsmith.graph.ops import Activation, Norm, ScaleRows, Value

MOST_EXPERTS = 1024
_NORMALIZED = "expert_weights_norm"
_ROUTER_NORM = "ffn_gate_inp.scale"


class Mixture(KeyGroup):
    count: int = key("expert_count")
    chosen: int = key("expert_used_count")
    normalized: bool = key(_NORMALIZED, absent=True)  # the chosen experts' shares add up to 1

    @classmethod
    def from_config(
        cls,
        config: Config,
        name: str = "num_local_experts",
        normalized: bool = True,
        chosen_name: str = "num_experts_per_tok",
    ) -> Self:
        """`name` is that of the count."""
        count, chosen = config.get(name, int), config.get(chosen_name, int)
        return cls(count=count, chosen=chosen, normalized=normalized)

    def check(self, model: Architecture) -> None:
        if not 0 < self.chosen <= self.count <= MOST_EXPERTS:
            raise ValueError(f"cannot choose {self.chosen} of {self.count} experts")

    def departures(self, model: Architecture) -> Iterator[Departure]:
        if not self.normalized:
            what = "makes the chosen experts' shares add up to 1, though norm_topk_prob is false"
            yield Departure(what, "0.03 on a small random model", {_NORMALIZED: None})


class RoutedExperts(Part):
    """Their sources are named and stacked as in a model of transformers 5."""

    mixture: Mixture
    width: int
    hidden: int
    activation: Activation = "silu"
    router: str = "mlp.gate"
    # As in gpt-oss: all have biases, a matrix is [inputs, outputs], and gate and up take turns.
    alternating: bool = False
    source: str = "mlp.experts"
    scales: str | None = None  # the source of a number for each expert, which scales its share
    before_router: Sequence[Part] = ()
    before_experts: Sequence[Part] = ()

    def rows(self) -> Iterator[Row]:
        count, inner = self.mixture.count, (self.hidden, self.width)
        bias: Bias = "always" if self.alternating else "never"
        yield from Chain([*self.before_router, *self.before_experts]).rows()
        if self.scales:
            yield Row("ffn_down_exps.scale", self.scales, (count,), when=True)
        yield from Projection("ffn_gate_inp", self.router, (count, self.width), in_f32, bias).rows()
        for index, name in enumerate(("gate", "up", "down")):
            is_down = name == "down"
            stem, shape = f"ffn_{name}_exps", (count, *(inner[::-1] if is_down else inner))
            source = self.source + (".down_proj" if is_down else ".gate_up_proj")
            if not self.alternating:
                yield Row(f"{stem}.weight", source, shape, None if is_down else half(index))
                continue
            matrices = transposed if is_down else _transposed_then(alternate(index))
            yield Row(f"{stem}.weight", source, shape, matrices)
            biases = in_f32 if is_down else alternate(index)
            yield Row(f"{stem}.bias", f"{source}_bias", shape[:2], biases)

    def forward(self, g: Tracer, x: Value) -> Value:
        scores = g.linear(Chain(self.before_router).forward(g, x), "ffn_gate_inp")
        x = Chain(self.before_experts).forward(g, x)
        return g.experts(x, scores, self.mixture.chosen, self.activation, self.mixture.normalized)


class RouterNorm(Part):
    """An RMS norm, divided by the root of the width."""

    source: str
    width: int
    epsilon: float

    def rows(self) -> list[Row]:
        return [Row(_ROUTER_NORM, self.source, (self.width,))]

    def forward(self, g: Tracer, x: Value) -> Value:
        norm = Norm(Value(x.width), x, "rms", self.epsilon, x.width, g.find(_ROUTER_NORM), None)
        return g.scale(g.record(norm), x.width**-0.5)


class SharedExpert(Part):
    """A feed-forward that every token goes through, with a share that one more score gives."""

    sizes: Sizes
    source: str = "mlp.shared_expert"

    def rows(self) -> Iterator[Row]:
        gate = f"{self.source}_gate.weight"
        yield Row("ffn_gate_inp_shexp.weight", gate, (self.sizes.width,), without_axis(0))
        yield from self._expert.rows()

    def forward(self, g: Tracer, x: Value) -> Value:
        share = g.activate(g.linear(x, "ffn_gate_inp_shexp"), "sigmoid")
        return g.record(ScaleRows(Value(x.width), self._expert.forward(g, x), share))

    @property
    def _expert(self) -> FeedForward:
        sources = {f"ffn_{x}": f"{self.source}.{x}_proj" for x in ("gate", "up", "down")}
        return FeedForward(self.sizes, "silu", sources, bias="never", suffix="_shexp")


def _transposed_then(transform: Transform) -> Transform:
    return lambda stack: transform(transposed(stack))
