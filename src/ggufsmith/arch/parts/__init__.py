"""What families are assembled from. A part gives both its table rows and its forward pass."""

from ggufsmith.arch.parts.attention import SelfAttention
from ggufsmith.arch.parts.experts import Mixture, RoutedExperts
from ggufsmith.arch.parts.feed_forward import FeedForward
from ggufsmith.arch.parts.gelu import Gelu
from ggufsmith.arch.parts.leaves import Embedding, Head, LayerNorm, Positions, Projection, RmsNorm
from ggufsmith.arch.parts.long_rotation import LongRotation
from ggufsmith.arch.parts.multipliers import Multipliers
from ggufsmith.arch.parts.rotation import PartialRotation, Rotation
from ggufsmith.arch.parts.structure import Chain, Decoder, Parallel, Residual, Scaled
from ggufsmith.arch.parts.windows import AlternatingWindows, Window, Windows

__all__ = [
    "AlternatingWindows", "Chain", "Decoder", "Embedding", "FeedForward", "Gelu", "Head",
    "LayerNorm", "LongRotation", "Mixture", "Multipliers", "Parallel", "PartialRotation",
    "Positions", "Projection", "Residual", "RmsNorm", "Rotation", "RoutedExperts", "Scaled",
    "SelfAttention", "Window", "Windows",
]  # fmt: skip
