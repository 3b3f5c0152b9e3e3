"""The ops. Each makes one float32 value of shape [tokens, width] out of earlier values.

An op answers for itself through the members of `Op`, so a new one is known by its kind only where
it is executed or differentiated.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, dataclass_transform

from ggufsmith.container import Floats, Tensor

NormKind = Literal["rms", "layer"]
Activation = Literal["silu", "gelu", "relu"]  # gelu is the tanh form


@dataclass(frozen=True, eq=False)
class Value:
    """An op's result. Values are compared and hashed by identity."""

    width: int


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclass(frozen=True, eq=False)
class Op:
    """Each subclass is a frozen dataclass. The defaults suit an op that works value by value."""

    out: Value
    # It reads positions or other rows, so a step cannot drop the unwanted rows before it.
    needs_all_rows: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    def operands(self) -> dict[str, Value]:
        """The values that the op reads, by field name."""
        return {k: x for k, x in vars(self).items() if isinstance(x, Value) and k != "out"}

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def fits(self) -> bool:
        """Whether its shapes agree. Native kernels take this on trust."""
        return all(x.width == self.out.width for x in self.operands().values())

    def matrices(self) -> list[tuple[Tensor, Value]]:
        """Each matrix that it multiplies, with the value that the matrix multiplies."""
        return []

    def work(self, seen: int) -> int:
        """Multiply-adds for a token that sees this many positions, at most. Affine in `seen`."""
        return sum(matrix.rows * matrix.width for matrix, _ in self.matrices())

    def state_shape(self, positions: int) -> tuple[int, ...] | None:
        """Of what it keeps for a sequence of this length, from one step to the next."""
        return None


class Source(Op):
    """Where a graph starts. The host makes its value out of the batch."""

    needs_all_rows = True


class Input(Source):
    """The batch's `hidden`: where a graph that was cut out of a larger one starts."""


class Embed(Source):
    """The row of `table` that each token's id, or its position, names."""

    table: Tensor
    by: Literal["token", "position"]

    def fits(self) -> bool:
        return self.table.width == self.out.width


class Linear(Op):
    """x @ weight.T + bias, with weight [out.width, x.width]."""

    x: Value
    weight: Tensor
    bias: Tensor | None

    def fits(self) -> bool:
        return (
            (self.weight.rows, self.weight.width) == (self.out.width, self.x.width)
            and _divides(self.weight.type.block_weights, self.x.width)
            and _is_vector(self.bias, self.out.width)
        )

    def matrices(self) -> list[tuple[Tensor, Value]]:
        return [(self.weight, self.x)]


class Columns(Op):
    """x[:, start : start + out.width], which takes fused projections apart."""

    x: Value
    start: int

    def fits(self) -> bool:
        return 0 <= self.start <= self.x.width - self.out.width


class Norm(Op):
    """Normalise each run of `group` columns, then apply weight and bias, both [group]."""

    x: Value
    kind: NormKind
    epsilon: float
    group: int
    weight: Tensor | None
    bias: Tensor | None

    def fits(self) -> bool:
        vectors = _is_vector(self.weight, self.group) and _is_vector(self.bias, self.group)
        return super().fits() and _divides(self.group, self.x.width) and vectors


class Rope(Op):
    """In each head, rotate pair i by the float32 product position * frequencies[i].

    With n frequencies, pair i is columns (2i, 2i + 1) if `interleaved`, else (i, i + n).
    Columns from 2n on pass through.
    """

    x: Value
    head_width: int
    frequencies: Floats
    interleaved: bool
    needs_all_rows = True

    def fits(self) -> bool:
        pairs_fit = self.frequencies.ndim == 1 and 2 * len(self.frequencies) <= self.head_width
        return super().fits() and _divides(self.head_width, self.x.width) and pairs_fit


class Attention(Op):
    """Store k and v in this op's own cache, then attend causally within each sequence.

    Query head h reads KV head h // (heads / kv_heads). Scores are scaled, then capped. With a
    window, the query at position p sees the keys at p - window < position <= p.
    """

    q: Value
    k: Value
    v: Value
    heads: int
    kv_heads: int
    scale: float
    softcap: float | None
    window: int | None
    needs_all_rows = True

    @property
    def head_width(self) -> int:
        return self.q.width // self.heads

    def fits(self) -> bool:
        return (
            self.q.width == self.out.width
            and _divides(self.heads, self.q.width)
            and _divides(self.kv_heads, self.heads)
            and self.k.width == self.v.width == self.kv_heads * self.head_width
            and (self.window or 0) >= 0
        )

    def work(self, seen: int) -> int:
        return 2 * self.q.width * seen

    def state_shape(self, positions: int) -> tuple[int, ...]:
        return 2, positions, self.k.width  # keys, then values


class Activate(Op):
    """function(x), multiplied by `times` in a gated feed-forward."""

    x: Value
    function: Activation
    times: Value | None


class Add(Op):
    x: Value
    y: Value


class Scale(Op):
    x: Value
    factor: float


class Softcap(Op):
    """cap * tanh(x / cap)."""

    x: Value
    cap: float


class Outputs(Op):
    """Only the rows of x that the batch's `outputs` lists, which may be none.

    Every op downstream works on that many rows, and none of them needs all rows.
    """

    x: Value
    needs_all_rows = True


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _is_vector(tensor: Tensor | None, width: int) -> bool:
    return tensor is None or (tensor.rows, tensor.width) == (1, width)
