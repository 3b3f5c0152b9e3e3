"""Lazy changes to a checkpoint's tensors. Each reads only what the requested rows need."""

import itertools
from collections.abc import Callable
from functools import partial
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
        shape = (tensor.rows - count, tensor.width)
        return Tensor(
            tensor.name, shape, tensor.type, lambda a, b: tensor.read(a + count, b + count)
        )

    return transform


def stacked(*parts: Tensor) -> Tensor:
    """Weights, or biases, of one shape: the outputs of the first, then those of the next."""
    first = parts[0]
    if any(part.shape != first.shape for part in parts):
        raise ValueError(f"have the shapes {[list(part.shape) for part in parts]}, which differ")
    if len(first.shape) == 1:
        return Tensor.of(first.name, np.concatenate([floats(part)[0] for part in parts]))
    if any(part.type != first.type for part in parts):
        return stacked(*(Tensor.computed(p.name, p.shape, partial(floats, p)) for p in parts))

    def read(start: int, stop: int) -> Bytes:
        pieces = [np.empty((0, first.row_bytes), np.uint8)]
        for top, part in zip(itertools.count(0, first.rows), parts, strict=False):
            if start < top + part.rows and top < stop:
                pieces.append(part.read(max(start - top, 0), min(stop - top, part.rows)))
        return np.concatenate(pieces)

    return Tensor(first.name, (len(parts) * first.shape[0], *first.shape[1:]), first.type, read)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, where `right` is small enough to read whole for each block of rows."""
    _require_matrices(left, right)
    if left.width != right.rows:
        raise ValueError(f"have the shapes {list(left.shape)} and {list(right.shape)}")
    shape = left.rows, right.width
    return Tensor.computed(left.name, shape, lambda *rows: floats(left, *rows) @ floats(right))


def transposed(tensor: Tensor) -> Tensor:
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
