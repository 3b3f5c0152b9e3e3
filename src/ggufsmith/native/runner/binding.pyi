from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Kernels:
    """The code for one instruction set."""

    @property
    def name(self) -> str: ...
    @property
    def panel(self) -> int: ...
    def prepared_row_bytes(self, type_id: int, width: int) -> int: ...
    def packed_row_bytes(self, type_id: int, width: int) -> int: ...
    def pack(
        self, type_id: int, width: int, stored: NDArray[np.uint8], out: NDArray[np.uint8]
    ) -> None:
        """Rows into panels. `out` has the rows of `stored`, rounded up to whole panels."""

def routing_row_bytes(chosen: int) -> int:
    """Of ROUTE's result."""

def usable() -> list[Kernels]:
    """The kernels that this processor runs, best first."""

class Program:
    def __init__(self, kernels: Kernels, stages: Sequence[Any], threads: int) -> None: ...
    def step(
        self,
        # start, count, each `struct cache`, and the recurrent states
        runs: Sequence[tuple[int, int, NDArray[np.uintp], NDArray[np.float32] | None]],
        outputs: NDArray[np.int32],
        buffers: Sequence[NDArray[Any]],
    ) -> None: ...
