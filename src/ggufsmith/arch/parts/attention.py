"""Attention, from its projections to its output."""

from collections.abc import Iterator, Mapping
from dataclasses import field

from ggufsmith.arch.base import Part, Sizes
from ggufsmith.arch.parts.leaves import Bias, Projection
from ggufsmith.arch.parts.rotation import Rotation
from ggufsmith.arch.parts.structure import Chain
from ggufsmith.arch.table import Row, Sources, Transform
from ggufsmith.arch.transforms import interleave_halves, separate_pairs
from ggufsmith.graph import Tracer, Value, ops

_USUAL = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")}


class SelfAttention(Part):
    sizes: Sizes
    # By GGUF name: attn_q, attn_k and attn_v, or one attn_qkv; and attn_output.
    sources: Mapping[str, Sources] = field(default_factory=_USUAL.copy)
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    bias: Bias = False
    output_bias: Bias | None = None  # if it is not as `bias`
    qk_norms: tuple[Part, Part] | tuple[()] = ()  # before the rotation
    rotation: Rotation | None = None
    # Whether a head's pairs are columns (2i, 2i + 1) and not (i, i + half), in the file and in the
    # checkpoint. Where the two differ, the rows of attn_q and attn_k are reordered.
    interleaved: bool = False
    saved_interleaved: bool = False
    scale: float | None = None  # of the scores; by default, 1 / sqrt(head width)
    softcap: float | None = None
    window: int | None = None
    causal: bool = True
    sinks: str | None = None  # their source
    temperature: tuple[float, int] | None = None  # beta and period, for Q after the rotation
    gated: bool = False  # each head of attn_q goes on with a gate, whose sigmoid scales its result

    def rows(self) -> Iterator[Row]:
        d, (q, k, v) = self.sizes.width, self._widths
        outputs = {"attn_q": q, "attn_k": k, "attn_v": v, "attn_qkv": q + k + v}
        output_bias = self.bias if self.output_bias is None else self.output_bias
        for name, source in self.sources.items():
            shape = (d, q // (1 + self.gated)) if name == "attn_output" else (outputs[name], d)
            bias = output_bias if name == "attn_output" else self.bias
            yield from Projection(name, source, shape, self._transform(name), bias).rows()
        yield from Chain(self.qk_norms).rows()
        if self.sinks:
            yield Row("attn_sinks.weight", self.sinks, (self.sizes.heads,))

    def forward(self, g: Tracer, x: Value) -> Value:
        if g.find("attn_qkv.weight"):  # which another converter may have fused
            q, k, v = g.split(g.linear(x, "attn_qkv"), *self._widths)
        else:
            q, k, v = (g.linear(x, name) for name in ("attn_q", "attn_k", "attn_v"))
        if self.gated:
            q, gate = g.split(q, *[self.sizes.head_width] * 2, groups=self.sizes.heads)
        if self.qk_norms:
            q, k = self.qk_norms[0].forward(g, q), self.qk_norms[1].forward(g, k)
        if self.rotation:
            q, k = self.rotation.rotate(g, q, k, self.sizes, self.interleaved)
        if self.temperature:
            q = g.scale_rows(q, ops.Temperature, *self.temperature)
        attended = g.attention(
            q, k, v, self.sizes.head_width, self.scale, self.softcap, self.window, self.causal
        )
        if self.gated:
            attended = g.activate(gate, "sigmoid", times=attended)
        return g.linear(attended, "attn_output")

    @property
    def _widths(self) -> list[int]:
        counts = self.sizes.heads * (1 + self.gated), self.sizes.kv_heads, self.sizes.kv_heads
        return [heads * self.sizes.head_width for heads in counts]

    def _transform(self, name: str) -> Transform | None:
        own, width = self.transforms.get(name), self.sizes.head_width
        reordered = name in ("attn_q", "attn_k") and self.interleaved != self.saved_interleaved
        if not (self.rotation and reordered):
            return own
        pairing = interleave_halves if self.interleaved else separate_pairs
        reorder = pairing(width, self.rotation.width)
        return (lambda *sources: reorder(own(*sources))) if own else reorder
