"""A mixture of experts, in the place of a feed-forward."""

from collections.abc import Iterator
from typing import Self

from ggufsmith.arch.base import Architecture, Departure, KeyGroup, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.leaves import Bias, Projection
from ggufsmith.arch.table import Row, Transform
from ggufsmith.arch.transforms import alternate, half, in_f32, transposed
from ggufsmith.graph import Tracer
from ggufsmith.graph.ops import Activation, Value

MOST_EXPERTS = 1024
_NORMALIZED = "expert_weights_norm"


class Mixture(KeyGroup):
    count: int = key("expert_count")
    chosen: int = key("expert_used_count")
    normalized: bool = key(_NORMALIZED, absent=True)  # the chosen experts' shares add up to 1

    @classmethod
    def from_config(
        cls, config: Config, name: str = "num_local_experts", normalized: bool = True
    ) -> Self:
        """`name` is that of the count."""
        count, chosen = config.get(name, int), config.get("num_experts_per_tok", int)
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

    def rows(self) -> Iterator[Row]:
        count, inner = self.mixture.count, (self.hidden, self.width)
        bias: Bias = "always" if self.alternating else "never"
        yield from Projection("ffn_gate_inp", self.router, (count, self.width), in_f32, bias).rows()
        for index, name in enumerate(("gate", "up", "down")):
            is_down = name == "down"
            stem, shape = f"ffn_{name}_exps", (count, *(inner[::-1] if is_down else inner))
            source = "mlp.experts.down_proj" if is_down else "mlp.experts.gate_up_proj"
            if not self.alternating:
                yield Row(f"{stem}.weight", source, shape, None if is_down else half(index))
                continue
            matrices = transposed if is_down else _transposed_then(alternate(index))
            yield Row(f"{stem}.weight", source, shape, matrices)
            biases = in_f32 if is_down else alternate(index)
            yield Row(f"{stem}.bias", f"{source}_bias", shape[:2], biases)

    def forward(self, g: Tracer, x: Value) -> Value:
        scores = g.linear(x, "ffn_gate_inp")
        return g.experts(x, scores, self.mixture.chosen, self.activation, self.mixture.normalized)


def _transposed_then(transform: Transform) -> Transform:
    return lambda stack: transform(transposed(stack))
