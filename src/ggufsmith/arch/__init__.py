"""One file for each architecture: its hyperparameters, its tensor table and its forward pass."""

from ggufsmith.arch.registry import from_config, from_weights, trace

__all__ = ["from_config", "from_weights", "trace"]
