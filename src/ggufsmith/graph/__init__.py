"""A forward pass as a flat list of coarse ops, which is all that a back end sees of a model."""

from ggufsmith.graph.graph import Graph, Layer
from ggufsmith.graph.low_rank import LowRank
from ggufsmith.graph.ops import Value
from ggufsmith.graph.tracer import Tracer

__all__ = ["Graph", "Layer", "LowRank", "Tracer", "Value"]
