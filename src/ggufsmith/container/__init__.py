"""`Weights`, and reading and writing them as GGUF."""

from ggufsmith.container.memo import remembering
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.shards import set_paths, whole_path
from ggufsmith.container.source import ByteSource, SourceFile
from ggufsmith.container.types import BF16, F16, F32, FLOAT_TYPES, NATIVE_TYPES, TensorType
from ggufsmith.container.values import scalar
from ggufsmith.container.weights import Bytes, Feed, Floats, Metadata, Tensor, Weights
from ggufsmith.container.writer import FileLayout, create_gguf, write_gguf

__all__ = [
    "BF16", "ByteSource", "Bytes", "F16", "F32", "FLOAT_TYPES", "Feed", "FileLayout", "Floats",
    "Metadata", "NATIVE_TYPES", "SourceFile", "Tensor", "TensorType", "Weights", "create_gguf",
    "read_gguf", "remembering", "scalar", "set_paths", "whole_path", "write_gguf",
]  # fmt: skip
