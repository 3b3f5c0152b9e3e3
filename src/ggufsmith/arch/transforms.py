"""Lazy changes to a checkpoint's tensors. Each reads only what the requested rows need."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container.weights import Bytes, Tensor
from ggufsmith.quant.codec import floats

Transform = Callable[[Tensor], Tensor]


def constant(values: NDArray[np.floating]) -> Callable[[], Tensor]:
    return lambda: Tensor.of("", values)


def interleave_halves(head_width: int) -> Transform:
    """Turn rotary pairs (i, i + half) into (2i, 2i + 1), in each head of a weight or a bias."""
    return reorder_heads(np.arange(head_width).reshape(2, -1).T.ravel())


def reorder_heads(order: NDArray[np.integer]) -> Transform:
    """Output i of each head becomes what was its output order[i]."""
    size = len(order)

    def transform(tensor: Tensor) -> Tensor:
        if tensor.shape[0] % size:
            raise ValueError(f"has {tensor.shape[0]} rows, which are not whole heads of {size}")
        if len(tensor.shape) == 1:
            return Tensor.of(tensor.name, floats(tensor).reshape(-1, size)[:, order].ravel())

        def read(start: int, stop: int) -> Bytes:
            first = start - start % size
            heads = tensor.read(first, stop + -stop % size)
            wanted = np.arange(start - first, stop - first)
            return heads[wanted - wanted % size + order[wanted % size]]

        return Tensor(tensor.name, tensor.shape, tensor.type, read)

    return transform
