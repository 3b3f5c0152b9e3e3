"""A gated delta net, which stands in the place of attention and has a state of fixed size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from ggufsmith.arch.base import Architecture, KeyGroup, Part
from ggufsmith.arch.config import Config
from ggufsmith.arch.keys import key
from ggufsmith.arch.parts.leaves import Projection, RmsNorm
from ggufsmith.arch.table import Row, Transform
from ggufsmith.arch.transforms import joined, without_axis
from ggufsmith.container import Bytes, Tensor
from ggufsmith.graph import Tracer, Value
from ggufsmith.quant.codec import floats


class DeltaHeads(KeyGroup):
    taps: int = key("ssm.conv_kernel")
    width: int = key("ssm.state_size")  # of a key, and of a value
    key_heads: int = key("ssm.group_count")
    count: int = key("ssm.time_step_rank")
    total_width: int = key("ssm.inner_size")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        width = config.not_null("linear_key_head_dim", int, 128)
        if config.not_null("linear_value_head_dim", int, 128) != width:
            what = "a linear_value_head_dim other than linear_key_head_dim"
            raise config.unsupported(what, "the two alike")
        count = config.not_null("linear_num_value_heads", int, 32)
        return cls(
            taps=config.not_null("linear_conv_kernel_dim", int, 4),
            width=width,
            key_heads=config.not_null("linear_num_key_heads", int, 16),
            count=count,
            total_width=count * width,
        )

    def check(self, model: Architecture) -> None:
        if not 0 < self.key_heads <= self.count or self.count % self.key_heads:
            raise ValueError(
                f"{self.count} heads (linear_num_value_heads) cannot share {self.key_heads} "
                "(linear_num_key_heads)"
            )
        if not 0 < self.total_width == self.count * self.width:
            raise ValueError(f"{self.count} heads of {self.width} are not {self.total_width} wide")
        if self.taps < 2:
            raise ValueError(f"a convolution of {self.taps} taps is not implemented")


class DeltaNet(Part):
    """In a checkpoint, a key head's value heads follow each other. In a file they take turns with
    the other key heads', so each tensor that has a part for every value head is reordered."""

    heads: DeltaHeads
    width: int
    epsilon: float
    source: str = "linear_attn"

    def rows(self) -> Iterator[Row]:
        heads, d, source = self.heads, self.width, self.source
        qkv, values = self._qkv_width, heads.total_width
        by_head, by_number = self._outputs_dealt(heads.width), self._outputs_dealt(1)
        for name, saved, outputs, transform in (
            ("attn_qkv", "qkv", qkv, by_head),
            ("attn_gate", "z", values, by_head),
            ("ssm_alpha", "a", heads.count, by_number),
            ("ssm_beta", "b", heads.count, by_number),
        ):
            yield from Projection(name, f"{source}.in_proj_{saved}", (outputs, d), transform).rows()
        yield Row(
            "ssm_conv1d.weight",
            f"{source}.conv1d.weight",
            (qkv, heads.taps),
            lambda tensor: by_head(_taps(tensor)),
        )
        yield Row("ssm_dt.bias", f"{source}.dt_bias", (heads.count,), self._inputs_dealt)
        yield Row("ssm_a", f"{source}.A_log", (heads.count,), self._rates)
        yield from self._norm.rows()
        (out,) = Projection("ssm_out", f"{source}.out_proj", (d, values), self._inputs_dealt).rows()
        yield replace(out, transforms_inputs=True)

    def forward(self, g: Tracer, x: Value) -> Value:
        def both(fused: str, **widths: int) -> list[Value]:
            if g.find(f"{fused}.weight"):  # as another converter writes them
                return g.split(g.linear(x, fused), *widths.values())
            return [g.linear(x, name) for name in widths]

        heads = self.heads
        qkv, gate = both("attn_qkv_gate", attn_qkv=self._qkv_width, attn_gate=heads.total_width)
        strengths, steps = both("ssm_beta_alpha", ssm_beta=heads.count, ssm_alpha=heads.count)
        read = g.delta_rule(g.convolve(qkv, "ssm_conv1d.weight"), steps, strengths, heads.key_heads)
        return g.linear(g.activate(gate, "silu", times=self._norm.forward(g, read)), "ssm_out")

    @property
    def _qkv_width(self) -> int:
        return 2 * self.heads.key_heads * self.heads.width + self.heads.total_width

    @property
    def _norm(self) -> RmsNorm:
        return RmsNorm("ssm_norm", f"{self.source}.norm", self.heads.width, self.epsilon)

    @property
    def _order(self) -> list[int]:
        """For each of the file's heads, the checkpoint's."""
        return np.arange(self.heads.count).reshape(self.heads.key_heads, -1).T.ravel().tolist()

    def _outputs_dealt(self, each: int) -> Transform:
        """Of a matrix whose last rows are the value heads', with this many for `each`."""

        def transform(matrix: Tensor) -> Tensor:
            first = matrix.rows - self.heads.count * each
            if len(matrix.shape) != 2 or first < 0:
                raise ValueError(f"has the shape {list(matrix.shape)}, with too few rows")
            if self.heads.count == self.heads.key_heads:
                return matrix
            dealt = [matrix.row_range(first + head * each, each) for head in self._order]
            return joined([matrix.row_range(0, first), *dealt] if first else dealt)

        return transform

    def _inputs_dealt(self, tensor: Tensor) -> Tensor:
        if tensor.width % self.heads.count:
            raise ValueError(f"has {tensor.width} columns, which are not {self.heads.count} heads")
        if self.heads.count == self.heads.key_heads:
            return tensor

        def read(start: int, stop: int) -> Bytes:
            shape = stop - start, self.heads.count, tensor.row_bytes // self.heads.count
            dealt = tensor.read(start, stop).reshape(shape).take(self._order, axis=1)
            return dealt.reshape(stop - start, tensor.row_bytes)

        return replace(tensor, read=read, mapped=None)

    def _rates(self, logarithms: Tensor) -> Tensor:
        dealt = self._inputs_dealt(logarithms)

        def rows(start: int, stop: int) -> np.ndarray:
            with np.errstate(over="ignore"):
                return -np.exp(floats(dealt, start, stop))

        return Tensor.computed(dealt.name, dealt.shape, rows)


def _taps(tensor: Tensor) -> Tensor:
    if tensor.shape[2:] == (1,):
        raise ValueError("is in MLX's layout, whose norms differ too, which is not implemented")
    return without_axis(1)(tensor)
