"""What the formats share: a weight is a level, less a zero, times a scale, by groups."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.checkpoint.elements import numbers, whole
from ggufsmith.checkpoint.packed.parts import Undecodable, misfit
from ggufsmith.container import Floats, Tensor, remembering

Array = NDArray[Any]
Shape = tuple[int, ...]
Rows = Callable[[int, int], Array]  # rows [start, stop) of a matrix
Decoded = tuple[Shape, Rows]  # [outputs, inputs]

# Name -> bits of exponent, bits of fraction, the exponent's bias, and the codes that are no number.
_SMALL_FLOATS = {
    "F8_E4M3": (4, 3, 7, [0x7F, 0xFF]),
    "F8_E4M3FNUZ": (4, 3, 8, [0x80]),
    "F8_E5M2FNUZ": (5, 2, 16, [0x80]),
    "F4_E2M1": (2, 1, 1, []),
}
FP8 = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")


@cache
def float_table(type_name: str) -> Floats:
    """The value of each code."""
    if type_name == "F8_E5M2":  # the upper byte of an F16
        return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)
    if type_name == "F8_E8M0":
        return np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
    exponent_bits, fraction_bits, bias, holes = _SMALL_FLOATS[type_name]
    exponent, fraction = np.divmod(
        np.arange(1 << exponent_bits + fraction_bits), 1 << fraction_bits
    )
    sizes = np.ldexp((exponent > 0) + fraction / 2**fraction_bits, exponent.clip(1) - bias)
    table = np.concatenate([sizes, -sizes]).astype(np.float32)
    table[holes] = np.nan
    return table


def values(tensor: Tensor, stored: Array, bytes_are: str = "F8_E8M0") -> Floats:
    """What `numbers` of a tensor stand for. Writers with no 8-bit floats save them as U8."""
    name = bytes_are if tensor.type.name == "U8" else tensor.type.name
    return float_table(name)[stored] if name.startswith("F8") else stored.astype(np.float32)


def plain_levels(tensor: Tensor) -> Rows:
    return lambda start, stop: values(tensor, numbers(tensor, start, stop))


def packed_levels(tensor: Tensor, bits: int, float_type: str = "") -> Rows:
    def rows(start: int, stop: int) -> Array:
        codes = fields(tensor.read(start, stop), bits)
        return float_table(float_type)[codes] if float_type else codes

    return rows


def fields(words: Array, bits: int) -> NDArray[np.uint8]:
    """Cut each row into codes, lowest bits first. A code may span two words."""
    octets, mask = np.ascontiguousarray(words).view(np.uint8), (1 << bits) - 1
    if 8 % bits == 0:
        codes = np.stack([octets >> shift & mask for shift in range(0, 8, bits)], axis=-1)
        return codes.reshape(len(octets), octets.shape[1] * 8 // bits)
    byte, shift = np.divmod(np.arange(octets.shape[1] * 8 // bits) * bits, 8)
    pairs = octets.take(byte + 1, axis=1, mode="clip").astype(np.uint16) << 8 | octets[:, byte]
    return (pairs >> shift.astype(np.uint16) & mask).astype(np.uint8)


@remembering(1)
def held(codes: Tensor) -> Array:
    """Where an output's codes are a column, the whole packed matrix is held: 112 MiB for a 70B."""
    return numbers(codes)


def scaled(
    shape: Shape, levels: Rows, scales: Rows, zeros: Rows | None = None, bias: Rows | None = None
) -> Decoded:
    """All but `levels` give a value for each weight, or one that broadcasts."""

    def rows(start: int, stop: int) -> Array:
        weights = levels(start, stop)[:, : shape[1]].astype(np.float32)  # without any padding
        if zeros:
            weights -= zeros(start, stop)
        weights *= scales(start, stop)
        return weights + bias(start, stop) if bias else weights

    return shape, rows


def spread(by_group: Rows, groups: Callable[[], Array]) -> Rows:
    """From a value for each group of a row to one for each weight; `groups` has each column's."""
    return lambda start, stop: by_group(start, stop).take(groups(), axis=1)


def runs(width: int, size: int) -> Callable[[], Array]:
    return lambda: np.arange(width) // size


def saved_groups(g_idx: Tensor, count: int) -> Callable[[], Array]:
    """Of a matrix whose columns were grouped in the order of their activations."""
    groups = numbers(g_idx)
    if not 0 <= groups.min() <= groups.max() < count:
        raise Undecodable("has groups that do not fit its scales")
    return lambda: whole(g_idx).ravel()


def group_size(length: int, count: int, stated: Collection[int], setting: str) -> int:
    """Of `count` groups, the last of which may be short: 192 is two of 96, or of 128."""
    if count in (1, length):
        return length // count
    likely = stated or [length // count, *(1 << power for power in range(length.bit_length()))]
    sizes = sorted({size for size in likely if size > 0 and -(-length // size) == count})
    # A short last group needs a setting, unless the size is every library's default.
    if len(sizes) == 1 and (stated or length % sizes[0] == 0 or sizes[0] == 128):
        return sizes[0]
    found = f"has {count} scales for {length} weights"
    if sizes and stated:
        raise Undecodable(f"{found}, which fits a {setting} of both {sizes[0]} and {sizes[1]}")
    if stated:
        raise Undecodable(f"{found}, which does not fit a {setting} of {min(stated)}")
    way_out = f"set the {setting} that it was made with in config.json's quantization_config"
    raise Undecodable(f"{found}, which does not tell how they are grouped", way_out)


def by_blocks(
    tensor: Tensor,
    shape: Shape,
    block: Shape = (),
    setting: str = "weight_block_size",
    bytes_are: str = "F8_E8M0",
) -> Rows:
    """Spread one value for the matrix, for each row, for each group of a row, or for each block."""
    # ModelOpt's blocks are [down, 1, across, 1].
    grid = tensor.shape[::2] if tensor.shape[1::2] == (1, 1) else (*tensor.shape, 1)[:2]
    if len(grid) != 2 or grid[0] * grid[1] != tensor.rows * tensor.width:
        raise misfit(tensor)
    height, width = (group_size(shape[i], grid[i], block[i : i + 1], setting) for i in (0, 1))

    def by_group(start: int, stop: int) -> Array:
        if height == 1 and tensor.shape == grid:  # too many to hold
            return values(tensor, numbers(tensor, start, stop), bytes_are)
        stored = whole(tensor).reshape(grid)[np.arange(start, stop) // height]
        return values(tensor, stored, bytes_are)

    return by_group if grid[1] == 1 else spread(by_group, runs(shape[1], width))


def with_factor(scales: Rows, apply: np.ufunc, factor: Tensor) -> Rows:
    """NVFP4's scales have one of their own."""
    return lambda start, stop: apply(scales(start, stop), whole(factor))
