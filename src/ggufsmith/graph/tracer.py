"""What a part's forward pass is written against: each call records one op."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from ggufsmith.container import Floats, Tensor
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.graph.low_rank import LowRank
from ggufsmith.graph.ops import Activation, NormKind, Value


class Tracer:
    """Weights are named without ".weight"; a bias is used wherever the file holds one.

    The tensors must already have been checked against the architecture's table.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        factors: Mapping[str, float] = {},
        products: Mapping[str, LowRank] = {},
    ) -> None:
        """`factors`, by a matrix's name, multiply its product after the bias. `products`, by a
        tensor's name, are an adapter's, and are added last."""
        self.tensors, self._factors, self._products = tensors, factors, products
        self.unused_products = set(products)
        self.scope = ""  # what names start with, such as "blk.0."
        self._ops: list[ops.Op] = []
        self._taps: dict[str, Value] = {}
        self.kept: dict[Hashable, Value] = {}  # by one layer, for later ones

    def finish(self, logits: Value) -> Graph:
        return Graph(tuple(self._ops), (logits,), self._taps)

    def find(self, name: str) -> Tensor | None:
        return self.tensors.get(self.scope + name)

    def tap(self, name: str, x: Value) -> Value:
        self._taps[name] = x
        return x

    def embed(self, name: str, by: ops.Lookup = "token") -> Value:
        table = self.tensors[f"{self.scope}{name}.weight"]
        x = self.record(ops.Embed(Value(table.width), table, by))
        if (product := self._product(self.scope + name)) is None:
            return x
        low = self.record(ops.Embed(Value(product.rank), product.up, by))
        up = Tensor.of(table.name, product.down.stored().view(np.float32).T)
        return self.add(x, self._times(low, up))

    def linear(self, x: Value, name: str, fallback: str = "") -> Value:
        """The weight is that of `fallback` if the file has none under `name`."""
        weight = self.find(f"{name}.weight") or self.tensors[f"{self.scope}{fallback}.weight"]
        if len(weight.shape) == 1:
            weight = replace(weight, shape=(1, weight.width))
        product = self.record(ops.Linear(Value(weight.rows), x, weight, self.find(f"{name}.bias")))
        product = self.scale(product, self._factors.get(self.scope + name, 1))
        return self._adapted(product, x, self._product(self.scope + name))

    def linear_rows(self, x: Value, name: str, first: int, count: int) -> Value:
        """By some rows of a matrix that all layers share, so `name` is outside the scope."""
        weight, product = self.tensors[f"{name}.weight"], self._product(name)
        y = self._times(x, weight.row_range(first, count))
        return self._adapted(y, x, product.row_range(first, count) if product else None)

    def split(self, x: Value, *widths: int, groups: int = 1) -> list[Value]:
        """`widths` are those within each group."""
        starts = accumulate(widths[:-1], initial=0)
        parts = zip(starts, widths, strict=True)
        return [self.record(ops.Columns(Value(groups * n), x, at, groups)) for at, n in parts]

    def norm(self, x: Value, name: str, kind: NormKind, epsilon: float) -> Value:
        weight, bias = self.find(f"{name}.weight"), self.find(f"{name}.bias")
        group = weight.width if weight else x.width  # a narrower weight normalises each head
        return self.record(ops.Norm(Value(x.width), x, kind, epsilon, group, weight, bias))

    def rope(
        self,
        x: Value,
        head_width: int,
        frequencies: Floats,
        *,
        interleaved: bool,
        length: float = 1,
    ) -> Value:
        return self.record(
            ops.Rope(Value(x.width), x, head_width, frequencies, interleaved, length)
        )

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        head_width: int,
        scale: float | None = None,
        softcap: float | None = None,
        window: int | None = None,
        causal: bool = True,
    ) -> Value:
        heads, kv_heads = q.width // head_width, k.width // head_width
        scale = head_width**-0.5 if scale is None else scale
        out = Value(q.width)
        sinks = self.find("attn_sinks.weight")
        return self.record(
            ops.Attention(out, q, k, v, heads, kv_heads, scale, softcap, window, sinks, causal)
        )

    def convolve(self, x: Value, name: str) -> Value:
        return self.record(ops.Convolve(Value(x.width), x, self.tensors[self.scope + name]))

    def delta_rule(self, qkv: Value, steps: Value, strengths: Value, key_heads: int) -> Value:
        out = Value(qkv.width // (2 * key_heads + steps.width) * steps.width)
        rates, bias = (self.tensors[self.scope + name] for name in ("ssm_a", "ssm_dt.bias"))
        return self.record(ops.DeltaRule(out, qkv, steps, strengths, rates, bias, key_heads))

    def experts(
        self, x: Value, scores: Value, chosen: int, function: Activation, normalized: bool = True
    ) -> Value:
        names = [f"ffn_{name}_exps" for name in ops.EXPERT_STACKS]
        gate, up, down = (self.tensors[f"{self.scope}{name}.weight"] for name in names)
        extras = [*(self.find(f"{name}.bias") for name in names), self.find(f"{names[2]}.scale")]
        out = Value(down.shape[-2])
        for name in names:
            extras += self._product(self.scope + name) or (None, None)
        return self.record(
            ops.Experts(out, x, scores, chosen, normalized, function, gate, up, down, *extras)
        )

    def activate(self, x: Value, function: Activation, *, times: Value | None = None) -> Value:
        return self.record(ops.Activate(Value(x.width), x, function, times))

    def add(self, x: Value, y: Value) -> Value:
        return self.record(ops.Add(Value(x.width), x, y))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.record(ops.Scale(Value(x.width), x, factor))

    def scale_by(self, x: Value, name: str) -> Value:
        """By the one number of a tensor, if the file has it."""
        weight = self.find(name)
        return self.record(ops.Scale(Value(x.width), x, 1, weight)) if weight else x

    def scale_rows(self, x: Value, source: Callable[..., ops.Source], *settings: float) -> Value:
        """By the one column that `source` makes with these settings. All layers share it."""
        if (key := (source, *settings)) not in self.kept:
            self.kept[key] = self.record(source(Value(1), *settings))
        return self.record(ops.ScaleRows(Value(x.width), x, self.kept[key]))

    def softcap(self, x: Value, cap: float | None) -> Value:
        return x if cap is None else self.record(ops.Softcap(Value(x.width), x, cap))

    def record(self, op: ops.Op) -> Value:
        self._ops.append(op)
        return op.out

    def _product(self, name: str) -> LowRank | None:
        self.unused_products.discard(f"{name}.weight")
        return self._products.get(f"{name}.weight")

    def _times(self, x: Value, weight: Tensor) -> Value:
        return self.record(ops.Linear(Value(weight.rows), x, weight, None))

    def _adapted(self, y: Value, x: Value, product: LowRank | None) -> Value:
        if product is None:
            return y
        return self.add(y, self._times(self._times(x, product.down), product.up))
