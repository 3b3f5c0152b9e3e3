"""The ops. Each makes one float32 value of shape [tokens, width] out of earlier values.

An op answers for itself through the members of `Op`, so a new one is known by its kind only where
it is executed or differentiated.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, dataclass_transform

from ggufsmith.container import Floats, Tensor
from ggufsmith.graph.low_rank import LowRank

NormKind = Literal["rms", "layer"]
Lookup = Literal["token", "position", "first"]
# gelu is the tanh form. clamped_silu, which is only gated, is
# g * sigmoid(CLAMPED_SLOPE * g) * (u + 1), with g = min(x, CLAMP) and u held within +-CLAMP.
Activation = Literal["silu", "gelu", "gelu_erf", "relu", "clamped_silu", "sigmoid"]
CLAMP, CLAMPED_SLOPE = 7.0, 1.702
# Positions that a window's ring keeps beyond the window: so far can a sequence go back.
REWIND = 512
EXPERT_STACKS = ("gate", "up", "down")
UNIT_EPSILON = 1e-6  # added to a sum of squares, where the delta rule makes a unit vector


@dataclass(frozen=True, eq=False)
class Value:
    """An op's result. Values are compared and hashed by identity."""

    width: int


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclass(frozen=True, eq=False)
class Op:
    """Each subclass is a frozen dataclass. The defaults suit an op that works value by value."""

    out: Value
    # It reads other rows or keeps state, so a step cannot drop the unwanted rows before it.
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

    def matrices(self) -> list[Tensor]:
        """Each matrix, or stack of matrices, that it multiplies."""
        return []

    def work(self, seen: int) -> int:
        """Multiply-adds for a token that sees this many positions, at most. Affine in `seen`."""
        return sum(matrix.rows * matrix.width for matrix in self.matrices())

    def state_shape(self, positions: int) -> tuple[int, ...] | None:
        """Of what it keeps for a sequence of this length, from one step to the next."""
        return None


class Source(Op):
    """Where a graph starts. The host makes its value out of the batch."""

    needs_all_rows = True


class Input(Source):
    """Columns of the batch's `hidden`: where a graph that was cut out of a larger one starts."""

    start: int = 0


class Embed(Source):
    """The row of `table` that each token's id, or its position, names; or the first for all."""

    table: Tensor
    by: Lookup

    def fits(self) -> bool:
        return self.table.width == self.out.width


class Temperature(Source):
    """One column: 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int

    def fits(self) -> bool:
        return self.out.width == 1 and self.period > 0


class TextIs(Source):
    """One column: 1 if the whole text's being longer than `limit` is as `longer` says, or else 0.

    So what a sequence has cached no longer holds once its text has grown past the limit.
    """

    limit: int
    longer: bool

    def fits(self) -> bool:
        return self.out.width == 1


class Linear(Op):
    """x @ weight.T + bias, with weight [out.width, x.width]."""

    x: Value
    weight: Tensor
    bias: Tensor | None

    def fits(self) -> bool:
        return (
            self.weight.shape == (self.out.width, self.x.width)
            and _divides(self.weight.type.block_weights, self.x.width)
            and _is_vector(self.bias, self.out.width)
        )

    def matrices(self) -> list[Tensor]:
        return [self.weight]


class Experts(Op):
    """Each token goes through the `chosen` gated feed-forwards that score highest for it.

    Their results are mixed by the softmax of the scores: of the chosen ones alone if `normalized`,
    and else of all. Of equal scores, the first wins. An expert's scale multiplies its share.
    """

    x: Value
    scores: Value  # the router's logits, one for each expert
    chosen: int
    normalized: bool
    function: Activation
    gate: Tensor  # [experts, hidden, x.width]
    up: Tensor
    down: Tensor  # [experts, out.width, hidden]
    gate_bias: Tensor | None  # [experts, hidden]
    up_bias: Tensor | None
    down_bias: Tensor | None
    scales: Tensor | None = None  # [experts]
    # An adapter's: each stack gains b @ a, expert by expert.
    gate_a: Tensor | None = None  # [experts, rank, x.width]
    gate_b: Tensor | None = None  # [experts, hidden, rank]
    up_a: Tensor | None = None
    up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None

    @property
    def count(self) -> int:
        return self.scores.width

    @property
    def products(self) -> dict[str, LowRank]:
        """The adapter's, by the name of the stack's field."""
        pairs = {n: (getattr(self, f"{n}_a"), getattr(self, f"{n}_b")) for n in EXPERT_STACKS}
        return {name: LowRank(a, b) for name, (a, b) in pairs.items() if a and b}

    def expert(self, index: int) -> tuple[Linear, Linear, "Activate", Linear]:
        """One of them as plain ops, from `x` to `out`, without the adapter's products."""

        def linear(out: Value, x: Value, stack: Tensor, biases: Tensor | None) -> Linear:
            return Linear(out, x, stack[index], biases and biases[index])

        gate, up, hidden = (Value(self.down.width) for _ in range(3))
        return (
            linear(gate, self.x, self.gate, self.gate_bias),
            linear(up, self.x, self.up, self.up_bias),
            Activate(hidden, gate, self.function, up),
            linear(self.out, hidden, self.down, self.down_bias),
        )

    def fits(self) -> bool:
        biases = filter(None, (self.gate_bias, self.up_bias, self.down_bias))
        return (
            0 < self.chosen <= self.count
            and all(stack.shape[:-2] == (self.count,) for stack in self.matrices())
            and all(t.shape[0] == self.count and t.shape[1:] for t in biases)
            and _is_vector(self.scales, self.count)
            and all(op.fits() for op in self.expert(0))
            and all(
                product.shape == getattr(self, name).shape and product.down.shape[1] == product.rank
                for name, product in self.products.items()
            )
        )

    def matrices(self) -> list[Tensor]:
        return [self.gate, self.up, self.down, *(t for ab in self.products.values() for t in ab)]

    def work(self, seen: int) -> int:
        return super().work(seen) // self.count * self.chosen


class Columns(Op):
    """From each of x's equal `groups`, the columns from `start` on. It takes fused projections
    apart, whether their parts follow each other or take turns head by head."""

    x: Value
    start: int
    groups: int = 1

    def fits(self) -> bool:
        are_whole = _divides(self.groups, self.x.width) and _divides(self.groups, self.out.width)
        return are_whole and 0 <= self.start * self.groups <= self.x.width - self.out.width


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
    The pairs are also multiplied by `length`. Columns from 2n on pass through.
    """

    x: Value
    head_width: int
    frequencies: Floats
    interleaved: bool
    length: float = 1

    def fits(self) -> bool:
        pairs_fit = self.frequencies.ndim == 1 and 2 * len(self.frequencies) <= self.head_width
        return super().fits() and _divides(self.head_width, self.x.width) and pairs_fit


class Attention(Op):
    """Store k and v in this op's own cache, then attend causally within each sequence.

    Query head h reads KV head h // (heads / kv_heads). Scores are scaled, then capped. With a
    window, the query at position p sees the keys at p - window < position <= p. A sink is one more
    score for a head, neither scaled nor capped, whose value is zero.

    If it is not `causal`, each query sees all of its run, which must then be a whole text.
    """

    q: Value
    k: Value
    v: Value
    heads: int
    kv_heads: int
    scale: float
    softcap: float | None
    window: int | None
    sinks: Tensor | None = None  # [heads]
    causal: bool = True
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
            and (self.causal or not self.window)
            and _is_vector(self.sinks, self.heads)
        )

    def oldest_seen(self, position: int) -> int:
        """The first position that a query at this one reads."""
        return max(0, position - self.window + 1) if self.window else 0

    def work(self, seen: int) -> int:
        return 2 * self.q.width * seen

    def state_shape(self, positions: int) -> tuple[int, ...]:
        """Keys, then values, of the last positions."""
        return 2, positions - self.oldest_seen(positions - REWIND), self.k.width


class SharedAttention(Op):
    """As `owner` attends, over what that has stored by now, but with other queries."""

    q: Value
    owner: Attention

    def fits(self) -> bool:
        return self.q.width == self.out.width == self.owner.q.width and self.owner.causal

    def work(self, seen: int) -> int:
        return self.owner.work(seen)


class Recurrence(Op):
    """Keeps a float32 state of a fixed size for each sequence, which is zero at position 0."""

    needs_all_rows = True

    @property
    def shape(self) -> tuple[int, int]:
        """Of the state."""
        raise NotImplementedError

    def state_shape(self, positions: int) -> tuple[int, ...]:
        return self.shape


class Convolve(Recurrence):
    """silu of each column's own causal convolution. The last tap weighs the token itself."""

    x: Value
    weight: Tensor  # [x.width, taps]

    @property
    def taps(self) -> int:
        return self.weight.width

    @property
    def shape(self) -> tuple[int, int]:
        """The last rows of x, the oldest first."""
        return self.taps - 1, self.x.width

    def fits(self) -> bool:
        return super().fits() and self.weight.shape == (self.x.width, self.taps) and self.taps > 1

    def work(self, seen: int) -> int:
        return self.x.width * self.taps


class DeltaRule(Recurrence):
    """The gated delta rule. Each head keeps a square matrix S, from keys to values.

    Head h takes q and k from key head h % key_heads, and divides each by
    sqrt(its sum of squares + UNIT_EPSILON). Then, token by token:

        S *= exp(rates[h] * softplus(steps[h] + step_bias[h]))
        S += outer(k, sigmoid(strengths[h]) * (v - k @ S))
        out = q @ S / sqrt(head_width)
    """

    qkv: Value  # the key heads' queries, then their keys, then all heads' values
    steps: Value  # one column for each head
    strengths: Value
    rates: Tensor  # [heads], negative
    step_bias: Tensor
    key_heads: int

    @property
    def heads(self) -> int:
        return self.steps.width

    @property
    def head_width(self) -> int:
        return self.out.width // self.heads

    @property
    def shape(self) -> tuple[int, int]:
        """Each head's S, row by row."""
        return self.heads, self.head_width**2

    def fits(self) -> bool:
        return (
            _divides(self.heads, self.out.width)
            and _divides(self.key_heads, self.heads)
            and self.qkv.width == (2 * self.key_heads + self.heads) * self.head_width
            and self.strengths.width == self.heads
            and all(_is_vector(vector, self.heads) for vector in (self.rates, self.step_bias))
        )

    def work(self, seen: int) -> int:
        return 3 * self.heads * self.head_width**2


class Activate(Op):
    """function(x), multiplied by `times` in a gated feed-forward."""

    x: Value
    function: Activation
    times: Value | None

    def fits(self) -> bool:
        return super().fits() and (self.function != "clamped_silu" or self.times is not None)


class Add(Op):
    x: Value
    y: Value


class Scale(Op):
    """x * factor, and times the one number of `weight`."""

    x: Value
    factor: float
    weight: Tensor | None = None

    def fits(self) -> bool:
        return super().fits() and _is_vector(self.weight, 1)


class ScaleRows(Op):
    """Each row of x times its own number."""

    x: Value
    factors: Value  # one column

    def fits(self) -> bool:
        return self.x.width == self.out.width and self.factors.width == 1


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
