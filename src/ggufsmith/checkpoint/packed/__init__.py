"""Decodes the matrices of an already quantized checkpoint, with one file for each format."""

from ggufsmith.checkpoint.packed.decoding import decoded
from ggufsmith.checkpoint.packed.settings import check_quantization
from ggufsmith.checkpoint.packed.spellings import SIDE_FILES, with_quantization

__all__ = ["SIDE_FILES", "check_quantization", "decoded", "with_quantization"]
