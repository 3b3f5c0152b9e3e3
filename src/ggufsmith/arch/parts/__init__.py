"""What families are assembled from. A part gives both its table rows and its forward pass."""

from ggufsmith.arch.parts.attention import SelfAttention
from ggufsmith.arch.parts.delta_net import DeltaHeads, DeltaNet
from ggufsmith.arch.parts.experts import Mixture, RoutedExperts, RouterNorm, SharedExpert
from ggufsmith.arch.parts.feed_forward import FeedForward
from ggufsmith.arch.parts.gelu import Gelu
from ggufsmith.arch.parts.layer_inputs import LayerInput, LayerInputs
from ggufsmith.arch.parts.leaves import (
    Embedding,
    Head,
    LayerNorm,
    LayerScalar,
    Positions,
    Projection,
    RmsNorm,
)
from ggufsmith.arch.parts.long_rotation import LongRotation
from ggufsmith.arch.parts.multipliers import Multipliers
from ggufsmith.arch.parts.rotation import PartialRotation, Rotation, SectionedRotation
from ggufsmith.arch.parts.sharing_attention import SharingAttention
from ggufsmith.arch.parts.structure import Chain, Decoder, Parallel, Residual, Scaled, Sum
from ggufsmith.arch.parts.windows import AlternatingWindows, Window, Windows

__all__ = [
    "AlternatingWindows", "Chain", "Decoder", "DeltaHeads", "DeltaNet", "Embedding", "FeedForward",
    "Gelu", "Head", "LayerInput", "LayerInputs", "LayerNorm", "LayerScalar", "LongRotation",
    "Mixture", "Multipliers", "Parallel", "PartialRotation", "Positions", "Projection", "Residual",
    "RmsNorm", "Rotation", "RoutedExperts", "RouterNorm", "Scaled", "SectionedRotation",
    "SelfAttention", "SharedExpert", "SharingAttention", "Sum", "Window", "Windows",
]  # fmt: skip
