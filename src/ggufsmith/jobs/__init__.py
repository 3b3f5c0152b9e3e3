"""Batch jobs: many models and types, resumable, on a local pool or a Ray cluster."""

from ggufsmith.jobs.api import batch

__all__ = ["batch"]
