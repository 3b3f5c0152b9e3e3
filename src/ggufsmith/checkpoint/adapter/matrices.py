"""The arithmetic of merging, a block of rows at a time."""

from dataclasses import replace
from functools import cache

import numpy as np

from ggufsmith.arch.transforms import joined
from ggufsmith.checkpoint.elements import whole
from ggufsmith.container import Floats, Tensor
from ggufsmith.graph import LowRank
from ggufsmith.quant.codec import floats


def scaled(factor: Tensor, scale: float) -> Tensor:
    """In F32."""
    return Tensor.computed(factor.name, factor.shape, lambda *rows: floats(factor, *rows) * scale)


def plus_low_rank(weight: Tensor, product: LowRank) -> Tensor:
    """Of a matrix, a stack, or a vector that serves as one row."""
    each = zip(weight.matrices(), *(factor.matrices() for factor in product), strict=True)
    summed = joined([plus_product(matrix, down, up, 1, False) for matrix, down, up in each])
    return replace(summed, shape=weight.shape)


def plus_product(
    weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool
) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        left, right = (whole(down).T, whole(up).T) if transposed else (whole(up), whole(down))
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            # In one layout, so that a tied embedding and head get the very same values.
            change = np.ascontiguousarray(left[start:stop]) @ np.ascontiguousarray(right)
            change *= scale
            change += floats(weight, start, stop)
        return change

    return Tensor.computed(weight.name, weight.shape, rows)


def plus_products(
    stack: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool
) -> Tensor:
    """PEFT's `down` has one expert's rows after another's; in `up`, their columns take turns."""
    count = stack.shape[0]
    rank = down.rows // count

    def merged(index: int) -> Tensor:
        own = Tensor.computed(up.name, (up.rows, rank), lambda a, b: whole(up)[a:b, index::count])
        return plus_product(
            stack[index], down.row_range(index * rank, rank), own, scale, transposed
        )

    return joined(list(map(merged, range(count))), count)


def turned(down: Tensor, up: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """From PEFT's factors for a stack of `count` matrices, those for their transposes."""
    in_turns = np.arange(down.rows).reshape(-1, count).T.ravel()
    in_runs = np.argsort(in_turns)
    return (
        Tensor.computed(down.name, up.shape[::-1], lambda a, b: whole(up)[:, in_turns[a:b]].T),
        Tensor.computed(up.name, down.shape[::-1], lambda a, b: whole(down)[in_runs, a:b].T),
    )


def with_lengths(weight: Tensor, lengths: Tensor, transposed: bool) -> Tensor:
    """DoRA: each output's weights keep their direction, and take a trained length."""

    @cache
    def column_lengths() -> Floats:
        squares = sum(np.square(floats(weight, *rows)).sum(0) for rows in weight.row_blocks())
        return np.sqrt(squares, dtype=np.float32)

    def rows(start: int, stop: int) -> Floats:
        values, wanted = floats(weight, start, stop), floats(lengths)[0]
        with np.errstate(all="ignore"):
            if transposed:
                return values * (wanted / column_lengths())
            return values * (wanted[start:stop] / np.linalg.norm(values, axis=1))[:, None]

    return Tensor.computed(weight.name, weight.shape, rows)


def with_rows(weight: Tensor, ids: np.ndarray, new_rows: Tensor) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        values, inside = floats(weight, start, stop).copy(), (ids >= start) & (ids < stop)
        values[ids[inside] - start] = whole(new_rows)[inside]
        return values

    return Tensor.computed(weight.name, weight.shape, rows)
