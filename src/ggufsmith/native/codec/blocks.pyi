import numpy as np
from numpy.typing import NDArray

PANEL: int
ISAS: tuple[str, ...]  # that this processor runs, slowest first

def encode(
    isa: str,
    type: int,
    values: NDArray[np.uint8],
    values_type: int,
    width: int,
    stored: NDArray[np.uint8],
    importance: NDArray[np.float32] | None = None,
    upper: NDArray[np.float32] | None = None,
) -> bool: ...
def decode(isa: str, type: int, stored: NDArray[np.uint8], values: NDArray[np.float32]) -> None: ...
