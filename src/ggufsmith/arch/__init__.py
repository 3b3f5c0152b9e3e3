"""One file for each family of models: its hyperparameters, and the parts that it is made of."""

from ggufsmith.arch.registry import (
    as_llama_cpp_reads,
    embedder_of,
    from_config,
    from_weights,
    refuse_embedder,
    trace,
    unfused,
    warn_of_obstacle,
)
from ggufsmith.arch.storage import FUSED

__all__ = [
    "FUSED",
    "as_llama_cpp_reads",
    "embedder_of",
    "from_config",
    "from_weights",
    "refuse_embedder",
    "trace",
    "unfused",
    "warn_of_obstacle",
]
