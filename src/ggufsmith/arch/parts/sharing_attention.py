"""Attention with a norm on each head of Q, K and V, whose keys and values later layers may read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ggufsmith.arch.base import Part, Sizes
from ggufsmith.arch.parts.leaves import Projection, RmsNorm
from ggufsmith.arch.parts.rotation import DIVISORS, Rotation
from ggufsmith.arch.table import Row
from ggufsmith.graph import Tracer, Value, ops


class SharingAttention(Part):
    """Its scores are not scaled. Only a layer without a window takes the rope's divisors."""

    sizes: Sizes
    epsilon: float
    rotation: Rotation
    window: int | None
    has_keys: bool  # or else it reads those of the last layer that has them, and the same window
    # False: the values are the keys before their norm. A bool lets a file have them or not.
    has_values: bool | None = None

    def rows(self) -> Iterator[Row]:
        d, (q, k, v) = self.sizes.width, self._widths
        yield from Projection("attn_q", "self_attn.q_proj", (q, d)).rows()
        yield from self._norm("q").rows()
        if self.has_keys:
            yield from Projection("attn_k", "self_attn.k_proj", (k, d)).rows()
            yield from self._norm("k").rows()
            (values,) = Projection("attn_v", "self_attn.v_proj", (v, d)).rows()
            yield replace(values, when=self.has_values)
        yield from Projection("attn_output", "self_attn.o_proj", (d, q)).rows()

    def forward(self, g: Tracer, x: Value) -> Value:
        width = self.sizes.head_width
        frequencies = self.rotation.frequencies(g, self.sizes, "" if self.window else DIVISORS)
        rope = partial(g.rope, head_width=width, frequencies=frequencies, interleaved=False)
        if g.find("attn_qkv.weight"):  # which another converter may have fused
            q, *own = g.split(g.linear(x, "attn_qkv"), *self._widths)
        else:
            q, *own = (g.linear(x, f"attn_{n}") for n in "qkv" if g.find(f"attn_{n}.weight"))
        if self.has_keys:
            k, v = own[0], own[-1]
            g.kept["keys", self.window] = rope(self._norm("k").forward(g, k))
            normed = ops.Norm(Value(v.width), v, "rms", self.epsilon, width, None, None)
            g.kept["values", self.window] = g.record(normed)
        q = rope(self._norm("q").forward(g, q))
        k, v = g.kept["keys", self.window], g.kept["values", self.window]
        return g.linear(g.attention(q, k, v, width, scale=1, window=self.window), "attn_output")

    @property
    def _widths(self) -> list[int]:
        kv_width = self.sizes.kv_heads * self.sizes.head_width
        return [self.sizes.heads * self.sizes.head_width, kv_width, kv_width]

    def _norm(self, of: str) -> RmsNorm:
        names = f"attn_{of}_norm", f"self_attn.{of}_norm"
        return RmsNorm(*names, self.sizes.head_width, self.epsilon)
