"""A few of each matrix's weights before rounding, which a quantized file keeps as a key.

They are values and not a hash, since one model has many last digits: it is saved in 16 or 32 bits,
and an adapter is merged by one program or another.
"""

from collections.abc import Mapping

import numpy as np

from ggufsmith.container import (
    BF16,
    F16,
    FLOAT_TYPES,
    Floats,
    Metadata,
    Tensor,
    TensorType,
    Weights,
    scalar,
)
from ggufsmith.quant.codec import OutOfRange, decode, encode, floats

KEY = "ggufsmith.source.fingerprint"  # SAMPLES floats a matrix, in the order of their names
VERSION_KEY, VERSION = KEY + "_version", 1
SAMPLES = 16
# The key of a file that is rounded with error feedback, and so has no other trace of its source.
CALIBRATION_TEXT = "ggufsmith.calibration.text"
_HALF_STEPS = {BF16: 2.0**-8, F16: 2.0**-11}  # the most that rounding moves a value, as a share


class Fingerprint:
    """Taken while the rows go by, since streamed weights are dear to read at any other time."""

    def __init__(self, weights: Weights) -> None:
        matrices = _matrices(weights)
        self._applies = all(tensor.type in FLOAT_TYPES for tensor in matrices)
        self._places = {tensor.name: place for place, tensor in enumerate(matrices)}
        self._samples = np.zeros((len(matrices), SAMPLES), np.float32)

    def note(self, tensor: Tensor, start: int, stop: int) -> None:
        """Rows [start, stop) have just been read."""
        if self._applies and tensor.name in self._places and start <= tensor.rows // 2 < stop:
            self._samples[self._places[tensor.name]] = _sample(tensor)

    def keys(self) -> Metadata:
        """None of a model that is quantized already."""
        return {KEY: self._samples.ravel(), VERSION_KEY: VERSION} if self._applies else {}


def fingerprint_keys(weights: Weights, blank: bool = False) -> Metadata:
    """A `blank` one has the size, and reads nothing."""
    fingerprint = Fingerprint(weights)
    for tensor in () if blank else weights.tensors.values():
        fingerprint.note(tensor, 0, tensor.rows)
    return fingerprint.keys()


def contradicted(file: Weights, sources: Mapping[str, Tensor]) -> list[str] | None:
    """The matrices that the file says were not `sources`; None if it has no usable fingerprint."""
    matrices, stored = _matrices(file), file.metadata.get(KEY)
    fits = isinstance(stored, np.ndarray) and stored.size == len(matrices) * SAMPLES
    if not fits or scalar(file, VERSION_KEY, int) != VERSION:
        return None
    with np.errstate(all="ignore"):
        recorded = np.asarray(stored, np.float32).reshape(-1, SAMPLES)
        return [
            tensor.name
            for tensor, values in zip(matrices, recorded, strict=True)
            if tensor.name in sources and _differ(values, _sample(sources[tensor.name]))
        ]


def narrowed(values: Floats, type: TensorType) -> Floats:
    """As a copy in a 16-bit type has them; NaN if it cannot."""
    try:
        return decode(encode(values.reshape(1, -1), type), type).reshape(values.shape)
    except OutOfRange:
        return np.full_like(values, np.nan)


def _matrices(weights: Weights) -> list[Tensor]:
    return [tensor for _, tensor in sorted(weights.tensors.items()) if tensor.rows > 1]


def _sample(tensor: Tensor) -> Floats:
    """Evenly along the middle row."""
    row = floats(tensor, tensor.rows // 2, tensor.rows // 2 + 1)[0]
    return row[np.arange(SAMPLES) * tensor.width // SAMPLES]


def _differ(first: Floats, second: Floats) -> bool:
    """By more than saving one in the other's type would. Two merges in 16 bits may round a few
    values differently, so it takes a quarter of them."""
    size, steps = np.sqrt(np.mean(np.square(second))), [_half_step(first), _half_step(second)]
    step = 0 if steps[0] == steps[1] else max(steps)
    allowed = step * (np.abs(second) + size / 4) + 1e-5 * size
    return bool(np.sum(np.abs(first - second) <= allowed) <= SAMPLES * 3 // 4)


def _half_step(values: Floats) -> float:
    """Of the coarsest type that holds these values."""
    holding = (type for type in _HALF_STEPS if np.array_equal(narrowed(values, type), values))
    return next(map(_HALF_STEPS.__getitem__, holding), 0)
