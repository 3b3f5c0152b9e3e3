"""A row of an architecture's tensor table, which checks both conversion and loading."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ggufsmith.container import Tensor

Sources = str | tuple[str, ...]  # in the checkpoint: one tensor, several, or none
# Makes a tensor out of its sources, lazily. It raises ValueError for shapes that it cannot take.
Transform = Callable[..., Tensor]

VOCABULARY = -1  # in a shape: as many as the embedding has rows
ANY = -2  # as a shape's first size: one or more


@dataclass(frozen=True)
class Row:
    name: str  # in the GGUF file
    source: Sources
    shape: tuple[int, ...]  # in the GGUF file, in numpy's order
    transform: Transform | None = None
    # None: every file holds the tensor. Otherwise a file may lack it, and conversion writes it
    # when this is true.
    when: bool | None = None
    # The transform changes a matrix's inputs, and not its outputs. An adapter's factors follow it.
    transforms_inputs: bool = False

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source

    def under(self, prefix: str, source_prefix: str) -> "Row":
        sources = tuple(source_prefix + source for source in self.sources)
        return replace(self, name=prefix + self.name, source=sources)

    def shape_for(self, vocabulary: int) -> tuple[int, ...]:
        """With the least that fits for ANY."""
        return tuple({VOCABULARY: vocabulary, ANY: 1}.get(size, size) for size in self.shape)

    def mismatch(self, tensor: Tensor, vocabulary: int) -> str | None:
        """What is wrong with the tensor's shape, if anything is."""
        expected = self.shape_for(vocabulary)
        if self.shape[0] == ANY and tensor.rows:
            expected = (tensor.rows, *expected[1:]) if len(tensor.shape) > 1 else expected[1:]
        if tensor.shape == expected:
            return None
        return f"has the shape {list(tensor.shape)}, not {list(expected)}"


def filled(name: str, shape: tuple[int, ...], value: float) -> Row:
    """A tensor that the checkpoint lacks and the file needs."""

    def make() -> Tensor:
        return Tensor.computed(
            name, shape, lambda start, stop: np.full((stop - start, shape[-1]), value)
        )

    return Row(name, (), shape, make)
