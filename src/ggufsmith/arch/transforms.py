"""Lazy changes to a checkpoint's tensors. Each reads only what the requested rows need."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.table import Transform
from ggufsmith.container import Bytes, Floats, Tensor, remembering
from ggufsmith.errors import Error
from ggufsmith.quant.codec import OutOfRange, encode, floats

_STRIPE_BYTES = 1 << 24


def constant(values: NDArray[np.floating]) -> Callable[[], Tensor]:
    return lambda: Tensor.of("", values)


def interleave_halves(head_width: int, rotated: int) -> Transform:
    """Turn rotary pairs (i, i + half) into (2i, 2i + 1), in the first `rotated` outputs of each
    head of a weight or a bias."""
    return _reorder_heads(
        head_width, lambda rows: np.r_[rows[:rotated].reshape(2, -1).T.ravel(), rows[rotated:]]
    )


def separate_pairs(head_width: int, rotated: int) -> Transform:
    """The reverse."""
    return _reorder_heads(
        head_width, lambda rows: np.r_[rows[0:rotated:2], rows[1:rotated:2], rows[rotated:]]
    )


def _reorder_heads(size: int, reorder: Callable[[NDArray[Any]], NDArray[Any]]) -> Transform:
    def transform(tensor: Tensor) -> Tensor:
        if tensor.shape[0] % size or not tensor.shape[0]:
            raise ValueError(f"has {tensor.shape[0]} rows, which are not whole heads of {size}")
        order = reorder(np.arange(size))  # only now is `size`, which a file may claim, bounded
        if len(tensor.shape) == 1:
            return Tensor.of(tensor.name, floats(tensor).reshape(-1, size)[:, order].ravel())

        def read(start: int, stop: int) -> Bytes:
            first = start - start % size
            heads = tensor.read(first, stop + -stop % size)
            wanted = np.arange(start - first, stop - first)
            return heads.take(wanted - wanted % size + order[wanted % size], axis=0)

        return Tensor(tensor.name, tensor.shape, tensor.type, read)

    return transform


def plus_one(tensor: Tensor) -> Tensor:
    """In F32, since 16 bits would round the sum."""
    return Tensor.computed(tensor.name, tensor.shape, lambda *rows: floats(tensor, *rows) + 1)


def scale_outputs(tensor: Tensor, factors: Floats) -> Tensor:
    """Multiply output i of a weight or a bias by factors[i], in F32 unless they are all 1."""
    if (factors == 1).all():
        return tensor
    if tensor.shape[0] != len(factors) or len(tensor.shape) > 2:
        raise ValueError(f"has the shape {list(tensor.shape)}, not {len(factors)} outputs")
    by_row = factors.reshape(tensor.rows, -1)
    return Tensor.computed(
        tensor.name, tensor.shape, lambda a, b: floats(tensor, a, b) * by_row[a:b]
    )


def amplified(power_of_two: int) -> Transform:
    """Multiply and keep the type: a power of two rounds nothing."""

    def transform(tensor: Tensor) -> Tensor:
        def read(start: int, stop: int) -> Bytes:
            try:
                return encode(floats(tensor, start, stop) * power_of_two, tensor.type)
            except OutOfRange as error:
                raise Error(
                    f"{tensor.name} times {power_of_two}: {error}", "use --layout native"
                ) from error

        return Tensor(tensor.name, tensor.shape, tensor.type, read)

    return transform


def without_first_rows(count: int) -> Transform:
    def transform(tensor: Tensor) -> Tensor:
        _require_matrices(tensor)
        return tensor.row_range(count, tensor.rows - count)

    return transform


def without_axis(axis: int) -> Transform:
    """Drop an axis of size 1, which is not the last. In F32, as llama.cpp needs such tensors."""

    def transform(tensor: Tensor) -> Tensor:
        shape = tensor.shape
        if shape[:-1][axis : axis + 1] != (1,):
            raise ValueError(f"has the shape {list(shape)}, whose axis {axis} is not of size 1")
        return replace(in_f32(tensor), shape=shape[:axis] + shape[axis + 1 :])

    return transform


def stacked(*parts: Tensor) -> Tensor:
    """Weights, or biases, of one shape: the outputs of the first, then those of the next."""
    first = parts[0]
    if any(part.shape != first.shape for part in parts):
        raise ValueError(f"have the shapes {[list(part.shape) for part in parts]}, which differ")
    if len(first.shape) == 1:
        return Tensor.of(first.name, np.concatenate([floats(part)[0] for part in parts]))
    return joined(parts)


def joined(parts: Sequence[Tensor], *leading: int) -> Tensor:
    """The rows of one tensor after another's, as a matrix or as a stack of `leading` matrices."""
    first = parts[0]
    if any(part.type != first.type for part in parts):
        parts = list(map(in_f32, parts))
    tops = list(accumulate((part.rows for part in parts), initial=0))

    def read(start: int, stop: int) -> Bytes:
        pieces = [
            parts[i].read(max(start - tops[i], 0), min(stop, tops[i + 1]) - tops[i])
            for i in range(bisect_right(tops, start) - 1, bisect_left(tops, stop))
        ] or [parts[0].read(0, 0)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    shape = *leading, tops[-1] // math.prod(leading), first.width
    return Tensor(first.name, shape, parts[0].type, read)


def half(index: int) -> Transform:
    """The first or the second half of the outputs of each matrix of a stack."""

    def transform(stack: Tensor) -> Tensor:
        _require_stack(stack)
        count, rows, _ = stack.shape
        starts = range(index * rows // 2, stack.rows, rows)
        return joined([stack.row_range(start, rows // 2) for start in starts], count)

    return transform


def alternate(index: int) -> Transform:
    """The even or the odd outputs of each matrix of a stack, or of each of its biases."""

    def transform(stack: Tensor) -> Tensor:
        if len(stack.shape) == 2:
            shape = stack.rows, stack.width // 2
            return Tensor.computed(
                stack.name, shape, lambda *rows: floats(stack, *rows)[:, index::2]
            )
        _require_stack(stack)

        def read(start: int, stop: int) -> Bytes:
            return np.ascontiguousarray(stack.read(2 * start, 2 * stop)[index::2])

        return Tensor(
            stack.name, (stack.shape[0], stack.shape[1] // 2, stack.width), stack.type, read
        )

    return transform


def regrouped_qkv(head_width: int) -> Transform:
    """From outputs that run (head, q/k/v, column) to all of Q, then of K, then of V."""

    def transform(tensor: Tensor) -> Tensor:
        if tensor.shape[0] % (3 * head_width):
            raise ValueError(f"has {tensor.shape[0]} rows, which are not whole heads")
        if len(tensor.shape) == 1:
            return Tensor.of(
                tensor.name, floats(tensor).reshape(-1, 3, head_width).swapaxes(0, 1).ravel()
            )
        starts = np.arange(0, tensor.rows, head_width).reshape(-1, 3).T.ravel().tolist()
        return joined([tensor.row_range(start, head_width) for start in starts])

    return transform


def in_f32(tensor: Tensor) -> Tensor:
    return Tensor.computed(tensor.name, tensor.shape, partial(floats, tensor))


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, where `right` is small enough to read whole for each block of rows."""
    _require_matrices(left, right)
    if left.width != right.rows:
        raise ValueError(f"have the shapes {list(left.shape)} and {list(right.shape)}")
    shape = left.rows, right.width
    return Tensor.computed(left.name, shape, lambda *rows: floats(left, *rows) @ floats(right))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Transposed(Tensor):
    source: Tensor


def transposed(tensor: Tensor) -> Tensor:
    """A matrix, or each of a stack. Blocks become floats, but come back when transposed again."""
    if isinstance(tensor, _Transposed):
        return replace(tensor.source, name=tensor.name)
    plain = in_f32(tensor) if tensor.type.block_weights > 1 else tensor
    made = joined(list(map(_transposed, plain.matrices())), *tensor.shape[:-2])
    return _Transposed(made.name, made.shape, made.type, made.read, source=tensor)


def _transposed(tensor: Tensor) -> Tensor:
    """Any row needs a pass over the whole source, so one pass makes a stripe of many rows."""
    _require_matrices(tensor)
    row_bytes = tensor.type.row_bytes(tensor.rows)
    height = max(1, _STRIPE_BYTES // row_bytes)

    def read(start: int, stop: int) -> Bytes:
        rows = np.empty((stop - start, row_bytes), np.uint8)
        for top in range(start - start % height, stop, height):
            stripe = _stripe(tensor, top, height)
            first, last = max(start, top), min(stop, top + height)
            rows[first - start : last - start] = stripe[first - top : last - top]
        return rows

    return Tensor(tensor.name, tensor.shape[::-1], tensor.type, read)


@remembering(2)
def _stripe(tensor: Tensor, first: int, count: int) -> Bytes:
    """Up to `count` columns from `first` on, as rows."""
    element = np.dtype(f"u{tensor.type.block_bytes}")
    stripe = np.empty((min(count, tensor.width - first), tensor.rows), element)
    for start, stop in tensor.row_blocks(1 << 18):
        stripe[:, start:stop] = tensor.read(start, stop).view(element)[:, first : first + count].T
    return stripe.view(np.uint8)


def _require_matrices(*tensors: Tensor) -> None:
    for tensor in tensors:
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise ValueError(f"has the shape {list(tensor.shape)}, which is no matrix")


def _require_stack(tensor: Tensor) -> None:
    if len(tensor.shape) != 3 or tensor.shape[1] % 2:
        raise ValueError(f"has the shape {list(tensor.shape)}, which is no stack of gates and ups")
