"""Checkpoints and GGUF files to GGUF files."""

from ggufsmith.convert.api import convert, quantize
from ggufsmith.convert.upgrading import upgrade

__all__ = ["convert", "quantize", "upgrade"]
