"""`Weights`: GGUF keys, and tensors that are read lazily by rows.

A GGUF file is one, and so is a checkpoint seen through its architecture's table. Converting,
quantizing and running all start from here.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container.types import F32, TensorType
from ggufsmith.progress import Progress

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# A value is a str, a bool, a numpy scalar, a 1-D numpy array or a list of str, and is stored with
# exactly that type. A plain int is stored as u32, and a plain float as f32.
Metadata = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]  # numpy's order: a row runs along the last dimension
    type: TensorType
    # Rows [start, stop) as stored, C-contiguous [stop - start, row_bytes]. Safe from any thread,
    # and keeps nothing resident. The caller must not write to the result.
    read: Callable[[int, int], Bytes] = field(repr=False)
    # All rows as a read-only view of a memory mapping, where a file holds them as they are.
    mapped: Callable[[], Bytes] | None = field(default=None, repr=False)
    # Raises if that file was written to. `read` checks for itself, but a mapping cannot.
    check_mapped: Callable[[], None] | None = field(default=None, repr=False)

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.width)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def bytes_as(self, type: TensorType) -> int:
        return self.rows * type.row_bytes(self.width)

    def stored(self) -> Bytes:
        """All rows as stored, without a copy where that is possible."""
        return self.mapped() if self.mapped else self.read(0, self.rows)

    def __getitem__(self, index: int) -> "Tensor":
        """One item along the first dimension, such as an expert of a stack, under the same name."""
        if not 0 <= index < self.shape[0]:
            raise IndexError(index)
        rows = self.rows // self.shape[0]
        return replace(self.row_range(index * rows, rows), shape=self.shape[1:])

    def matrices(self) -> list["Tensor"]:
        """Those of a stack; or else the tensor itself."""
        return [self[i] for i in range(self.shape[0])] if len(self.shape) == 3 else [self]

    def row_range(self, first: int, count: int) -> "Tensor":
        """`count` rows from `first` on, as a matrix."""
        whole = self.mapped
        return Tensor(
            self.name,
            (count, self.width),
            self.type,
            lambda start, stop: self.read(first + start, first + stop),
            (lambda: whole()[first : first + count]) if whole else None,
            self.check_mapped,
        )

    def row_blocks(self, weights: int = 1 << 20, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """(start, stop) pairs that cover the rows, about `weights` values at a time."""
        step = max(1, weights // (self.width * multiple)) * multiple
        for start in range(0, self.rows, step):
            yield start, min(start + step, self.rows)

    @classmethod
    def computed(
        cls, name: str, shape: tuple[int, ...], rows: Callable[[int, int], NDArray[Any]]
    ) -> "Tensor":
        """An F32 tensor whose rows [start, stop) come from a function."""

        def read(start: int, stop: int) -> Bytes:
            return np.ascontiguousarray(rows(start, stop), np.float32).view(np.uint8)

        return cls(name, shape, F32, read)

    @classmethod
    def of(cls, name: str, values: NDArray[Any]) -> "Tensor":
        """An F32 tensor that holds `values`."""
        matrix = values.reshape(-1, values.shape[-1])
        return cls.computed(name, values.shape, lambda start, stop: matrix[start:stop])


class Feed(Protocol):
    """Bytes that arrive once and in order. Any read works, but those in order cost the least."""

    def place_of(self, read: Callable[[], object]) -> int | None:
        """Where `read` would begin, if it needs the feed at all. Ask before the feed flows."""

    def flowing(self) -> AbstractContextManager[None]:
        """When the block ends, so does every read that is waiting."""

    def move_to(self, place: int) -> None:
        """Say that little before `place` is still needed."""

    def finish(self, progress: Progress) -> None:
        """Raise unless all that was read is what the source holds. Till then, trust none of it."""


@dataclass(frozen=True)
class Weights:
    source: str  # what to call it in a message
    metadata: Metadata
    tensors: Mapping[str, Tensor]  # in file order
    feed: Feed | None = field(default=None, kw_only=True)  # where the tensors are streamed

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())
