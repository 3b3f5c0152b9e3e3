"""Checkpoints and GGUF files to GGUF files."""

from ggufsmith.convert.api import convert, quantize

__all__ = ["convert", "quantize"]
