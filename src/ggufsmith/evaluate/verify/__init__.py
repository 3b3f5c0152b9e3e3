"""Holds a GGUF file to the checkpoint that it claims to be."""

from ggufsmith.evaluate.verify.api import verify
from ggufsmith.evaluate.verify.report import Check, Report

__all__ = ["Check", "Report", "verify"]
