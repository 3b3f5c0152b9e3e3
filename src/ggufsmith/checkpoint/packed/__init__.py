"""Decodes the matrices of an already quantized checkpoint, with one file for each format."""

from ggufsmith.checkpoint.packed.decoding import check_quantization, decoded
from ggufsmith.checkpoint.packed.spellings import SIDE_FILES, with_quantization

__all__ = ["SIDE_FILES", "check_quantization", "decoded", "with_quantization"]
