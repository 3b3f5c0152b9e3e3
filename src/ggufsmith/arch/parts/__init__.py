"""What families are assembled from. A part gives both its table rows and its forward pass."""

from ggufsmith.arch.parts.attention import SelfAttention
from ggufsmith.arch.parts.feed_forward import FeedForward
from ggufsmith.arch.parts.leaves import Embedding, Head, LayerNorm, Positions, Projection, RmsNorm
from ggufsmith.arch.parts.rotation import PartialRotation, Rotation
from ggufsmith.arch.parts.structure import Chain, Decoder, Parallel, Residual, Scaled

__all__ = [
    "Chain", "Decoder", "Embedding", "FeedForward", "Head", "LayerNorm", "Parallel", "Positions",
    "PartialRotation", "Projection", "Residual", "RmsNorm", "Rotation", "Scaled", "SelfAttention",
]  # fmt: skip
