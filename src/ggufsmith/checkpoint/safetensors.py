"""Reads a safetensors file's header into lazy tensors.

The safetensors package reads through a mapping, whose pages stay resident; rows read with pread
keep the converter's memory flat.
"""

import json
from pathlib import Path
from typing import Any

from ggufsmith.checkpoint.elements import ELEMENT_TYPES
from ggufsmith.container import ByteSource, SourceFile, Tensor
from ggufsmith.errors import Error

MOST_HEADER_BYTES = 1 << 23  # 60,000 tensors; parsed, it takes 30 times as much at the worst
MOST_DIMENSIONS = 8


def read_safetensors(source: Path | ByteSource) -> dict[str, Tensor]:
    file = SourceFile(source) if isinstance(source, Path) else source
    try:
        length = int.from_bytes(file.read(0, 8), "little")
        if length > min(file.size - 8, MOST_HEADER_BYTES):
            raise ValueError(f"its header claims {length:,} bytes")
        header = json.loads(file.read(8, length).tobytes())
        header.pop("__metadata__", None)
        tensors = {name: _tensor(file, 8 + length, name, entry) for name, entry in header.items()}
        _check_tiling([entry["data_offsets"] for entry in header.values()], file.size - 8 - length)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Error(
            f"damaged safetensors file ({error!s:.200})", "download it again", file=file.path
        ) from error
    return tensors


def _tensor(file: ByteSource, data_start: int, name: str, entry: dict[str, Any]) -> Tensor:
    shape, (start, end) = tuple(entry["shape"]) or (1,), entry["data_offsets"]
    in_range = all(type(number) is int and 0 <= number < 1 << 48 for number in (*shape, start, end))
    if not in_range or len(shape) > MOST_DIMENSIONS or len(name) > 255:
        raise ValueError(f"{name} has a bad name, shape or offset")
    if (element := ELEMENT_TYPES.get(entry["dtype"])) is None:
        raise ValueError(f"{name} has the unknown type {entry['dtype']}")
    tensor = file.tensor(name, shape, element, data_start + start)
    if tensor.nbytes != end - start:
        raise ValueError(f"{name}'s shape and size disagree")
    return tensor


def _check_tiling(spans: list[list[int]], data_bytes: int) -> None:
    """The format has no checksum, but a download resumed at the wrong place fails this."""
    covered = 0
    for start, end in sorted(spans):
        if start != covered:
            raise ValueError("its tensors overlap or leave a gap")
        covered = end
    if covered != data_bytes:
        raise ValueError(f"it is {data_bytes - covered:,} bytes longer than its tensors")
