"""Stand-ins for the matrices whose type a native back end has no kernel for."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ggufsmith.container import F16, Bytes, Tensor
from ggufsmith.container.types import Q4_0
from ggufsmith.errors import listed, warn
from ggufsmith.quant.codec import floats
from ggufsmith.quant.foreign import LEVELS, as_q4_0


def widened(tensors: Iterable[Tensor], backend: str) -> dict[Tensor, Tensor]:
    """Each in a type that every back end multiplies, with a warning that names `backend`."""
    wide = {tensor: _widened(tensor) for tensor in tensors}
    if wide:
        old, new = (sorted({t.type.name for t in each}) for each in (wide, wide.values()))
        warn(
            f"{backend} has no kernels for {listed(old)}: those tensors are widened to "
            f"{' and '.join(new)}, which is slower and takes more memory"
        )
    return wide


def _widened(tensor: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        if tensor.type in LEVELS:
            return as_q4_0(tensor.read(start, stop), tensor.type)
        return floats(tensor, start, stop).astype(np.float16).view(np.uint8)

    return replace(tensor, type=Q4_0 if tensor.type in LEVELS else F16, read=read, mapped=None)
