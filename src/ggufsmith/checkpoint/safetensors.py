"""Reads a safetensors file's header into lazy tensors.

The safetensors package reads through a mapping, whose pages stay resident; rows read with pread
keep the converter's memory flat.
"""

import json
from pathlib import Path

from ggufsmith.container.source import SourceFile
from ggufsmith.container.types import BF16, F16, F32, TensorType
from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error

MOST_HEADER_BYTES = 1 << 25

_OTHER_SIZES = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "I16": 2, "I32": 4}
_OTHER_SIZES |= {"I64": 8, "F64": 8}
# The others have no GGUF id: they are buffers, or the parts of an already quantized matrix.
ELEMENT_TYPES = {"F32": F32, "F16": F16, "BF16": BF16} | {
    name: TensorType(name, -1, 1, size) for name, size in _OTHER_SIZES.items()
}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    file = SourceFile(path)
    try:
        length = int.from_bytes(file.read(0, 8), "little")
        if length > min(file.size - 8, MOST_HEADER_BYTES):
            raise ValueError(f"its header claims {length:,} bytes")
        header = json.loads(file.read(8, length).tobytes())
        header.pop("__metadata__", None)
        return {name: _tensor(file, 8 + length, name, entry) for name, entry in header.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Error(f"{path}: damaged safetensors file ({error}); download it again") from error


def _tensor(file: SourceFile, data_start: int, name: str, entry: dict[str, list[int]]) -> Tensor:
    shape, (start, end) = tuple(entry["shape"]) or (1,), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError(f"{name} has a bad shape or offset")
    if (element := ELEMENT_TYPES.get(str(entry["dtype"]))) is None:
        raise ValueError(f"{name} has the unknown type {entry['dtype']}")
    tensor = file.tensor(name, shape, element, data_start + start)
    if tensor.nbytes != end - start:
        raise ValueError(f"{name}'s shape and size disagree")
    return tensor
