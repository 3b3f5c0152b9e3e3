"""How far a right file may be from its checkpoint. Every limit follows from a type's noise."""

from ggufsmith.container import BF16, F16, F32, TensorType
from ggufsmith.container.types import F8_E4M3

_FLOAT_NOISE = {F32: 0.0, F16: 2.1e-4, BF16: 1.7e-3, F8_E4M3: 2.7e-2}
SOURCE_LIMIT = 2e-5  # between two ways of decoding or merging, both in float32


def noise(type: TensorType, source: TensorType = F32) -> float:
    """The relative error that storing normally distributed `source` weights as `type` leaves."""
    if type == source:
        return 0.0
    bits = 8 * type.block_bytes / type.block_weights
    return _FLOAT_NOISE.get(type, 2 * 2**-bits)


def tensor_limit(noise: float) -> float:
    """Calibration moves error to the weights that matter least, which raises its sum."""
    return min(max(1e-6, 4 * noise), 0.85)


def row_limit(noise: float) -> float:
    """A row that has been wiped, or replaced by another, is at 1 or more."""
    return min(max(1e-6, 16 * noise), 0.98)


def layer_limit(noise: float) -> float:
    """The floor leaves room for the erf form of GELU, which others' files run with tanh."""
    return max(1e-3, 10 * noise)


def vector_limit(noise: float) -> float:
    """Of 1 - cosine, which grows with the square of an error, as a KL divergence does."""
    return min(kl_limit(noise, 0, 0), 0.9)


def kl_limit(noise: float, head_noise: float, logit_size: float) -> float:
    """The head's error in a logit grows with the logit, and GPT-2's are all near -100."""
    return max(1e-4, 300 * noise**2 + (head_noise * logit_size) ** 2)
