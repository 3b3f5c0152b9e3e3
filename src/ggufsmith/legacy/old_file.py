"""Reads the formats from before GGUF: ggml, ggmf and ggjt.

Each is a magic, perhaps a version, seven numbers, the tokens, and then tensors to the end.
"""

from dataclasses import dataclass
from functools import partial

from ggufsmith.container import NATIVE_TYPES, Tensor, TensorType
from ggufsmith.container.reader import MOST_ENTRIES, MOST_NAME_BYTES, OLD_MAGICS
from ggufsmith.container.source import Cursor, SourceFile
from ggufsmith.errors import Error
from ggufsmith.quantities import round_up

MOST_TOKENS = 1 << 18  # no model of the time had more
MOST_TOKEN_BYTES = 1 << 10

_VERSIONS = {"ggmf": (1,), "ggjt": (1, 2, 3)}
_TYPES = {type.id: type for type in NATIVE_TYPES if type.id <= 14}
_REMOVED_TYPES = {4: "Q4_2", 5: "Q4_3"}
# Blocks were laid out anew twice in May 2023: all of them, and then these with an F16 scale.
_CHANGED_TWICE = ("Q4_0", "Q4_1", "Q8_0")
_CURRENT_BLOCKS = 2


@dataclass(frozen=True)
class OldFile:
    source: str
    format: str  # such as "ggjt v3"
    is_gptj: bool
    numbers: tuple[int, ...]  # the header's first six
    file_type: int
    tokens: list[bytes]
    scores: list[float]  # empty in the oldest format
    tensors: dict[str, Tensor]


def is_old_file(file: SourceFile) -> bool:
    return file.head[:4] in OLD_MAGICS


def read_old_file(file: SourceFile) -> OldFile:
    name, cursor = OLD_MAGICS[file.head[:4]], Cursor(file, partial(_damaged, file), 4)
    version = cursor.unpack("<I")[0] if name in _VERSIONS else 0
    if version not in _VERSIONS.get(name, (0,)):
        raise cursor.damaged(f"there is no version {version} of {name}")
    *numbers, file_type = cursor.unpack("<7I")
    vocabulary = numbers[0]
    if not 3 <= vocabulary <= MOST_TOKENS:
        raise cursor.damaged(f"it claims {vocabulary:,} tokens")
    # GPT-J counts its tokens a second time, where Llama has its first token's length.
    is_gptj = name == "ggml" and file.head[32:36] == file.head[4:8]
    cursor.position += 4 * is_gptj

    tokens, scores = list[bytes](), list[float]()
    for _ in range(vocabulary):
        tokens.append(cursor.take(cursor.unpack("<I")[0], MOST_TOKEN_BYTES))
        scores += cursor.unpack("<f") if version else ()
    blocks = file_type // 1000 if is_gptj else version - 1 if name == "ggjt" else 0
    tensors = _read_tensors(cursor, blocks, alignment=32 if name == "ggjt" else 1)
    format = f"{name} v{version}" if version else name
    return OldFile(
        str(file.path), format, is_gptj, tuple(numbers), file_type % 1000, tokens, scores, tensors
    )


def _read_tensors(cursor: Cursor, blocks: int, alignment: int) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    while cursor.position < cursor.file.size:
        dimensions, name_bytes, type_id = cursor.unpack("<3I")
        if len(tensors) == MOST_ENTRIES:
            raise cursor.damaged(f"it has more than {MOST_ENTRIES:,} tensors")
        if dimensions not in (1, 2):
            raise cursor.damaged(f"tensor {len(tensors)} has {dimensions} dimensions")
        shape = cursor.unpack(f"<{dimensions}I")[::-1]
        name = cursor.take(name_bytes, MOST_NAME_BYTES).decode(errors="replace")
        type = _current_type(cursor, name, type_id, blocks)
        if name in tensors or 0 in shape or shape[-1] % type.block_weights:
            raise cursor.damaged(f"{name} appears twice or has the shape {list(shape)}")
        start = round_up(cursor.position, alignment)
        tensors[name] = cursor.file.tensor(name, shape, type, start)
        cursor.position = start + tensors[name].nbytes
    return tensors


def _current_type(cursor: Cursor, name: str, type_id: int, blocks: int) -> TensorType:
    """`blocks` counts the changes of layout that the file has seen."""
    type = _TYPES.get(type_id)
    if type is None and type_id not in _REMOVED_TYPES:
        raise cursor.damaged(f"{name} has the unknown type {type_id}")
    needed = 0 if type and not type.quantized else 1 + (str(type) in _CHANGED_TWICE)
    if type is None or not needed <= blocks <= _CURRENT_BLOCKS:
        raise Error(
            f"{name} is {type or _REMOVED_TYPES[type_id]} in a block layout that was given up in "
            "May 2023",
            "upgrade the F16 file, or convert the checkpoint",
            file=cursor.file.path,
        )
    return type


def _damaged(file: SourceFile, cause: str) -> Error:
    cause = f"damaged, or an old file of a model other than Llama and GPT-J: {cause}"
    return Error(cause, "download it again, or convert the checkpoint", file=file.path)
