"""Tells a garbled range from a sound one by fetching it again.

The Hub's hash says only that something in a file is wrong, and only at the file's end. These
checksums are weak and quick: they choose among copies, and the hash still decides.
"""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from ggufsmith.checkpoint.hub import CHECK_THE_LINE
from ggufsmith.checkpoint.remote.ranges import RemoteFile
from ggufsmith.container import Bytes
from ggufsmith.errors import TransientError

_MOST_COPIES = 12


class GarbledError(TransientError):
    """`found` is the hash of what arrived, where a whole file did."""

    def __init__(self, file: Path, found: str = "") -> None:
        cause = "what arrived is not the file that Hugging Face has"
        super().__init__(cause, CHECK_THE_LINE, file=file)
        self.found = found


class Copies:
    """Remembers how each range has arrived, from one try at a conversion to the next."""

    def __init__(self) -> None:
        self.needed = 1  # alike, before one is used
        self._seen = defaultdict[tuple[Path, int, int], Counter[int]](Counter)

    def fill(self, file: RemoteFile, start: int, data: Bytes) -> Bytes:
        seen = self._seen[file.path, start, len(data)]
        for _ in range(_MOST_COPIES):
            seen[found := checksum(file.fill(start, data))] += 1
            if seen[found] >= self.needed:
                return data
        raise GarbledError(file.path)


def checksum(data: Bytes) -> int:
    whole = len(data) - len(data) % 8
    return int(data[:whole].view(np.uint64).sum()) + int.from_bytes(data[whole:].tobytes())
