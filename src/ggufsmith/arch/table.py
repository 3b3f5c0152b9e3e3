"""A row of an architecture's tensor table, which checks both conversion and loading."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggufsmith.container.weights import Tensor

VOCABULARY = -1  # in a shape: as many as the embedding has rows


@dataclass(frozen=True)
class Row:
    name: str  # in the GGUF file
    source: str | tuple[str, ...]  # in the checkpoint: one tensor, several, or none
    shape: tuple[int, ...]  # in the GGUF file, in numpy's order
    # Makes the tensor out of its sources, lazily. It raises ValueError for shapes it cannot take.
    transform: Callable[..., Tensor] | None = None
    # None: every file holds the tensor. Otherwise a file may lack it, and conversion writes it
    # when this is true.
    when: bool | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source

    def shape_for(self, vocabulary: int) -> tuple[int, ...]:
        return tuple(vocabulary if size == VOCABULARY else size for size in self.shape)

    def mismatch(self, tensor: Tensor, vocabulary: int) -> str | None:
        """What is wrong with the tensor's shape, if anything is."""
        expected = self.shape_for(vocabulary)
        if tensor.shape == expected:
            return None
        return f"has the shape {list(tensor.shape)}, not {list(expected)}"


def linear(
    name: str,
    source: str,
    shape: tuple[int, int],
    transform: Callable[..., Tensor] | None = None,
    *,
    bias: bool | None = False,
) -> list[Row]:
    """A matrix and its bias, which is optional unless `bias` is None."""
    return [
        Row(f"{name}.weight", f"{source}.weight", shape, transform),
        Row(f"{name}.bias", f"{source}.bias", shape[:1], transform, when=bias),
    ]


def layer_norm(name: str, source: str, width: int) -> list[Row]:
    return [Row(f"{name}.{part}", f"{source}.{part}", (width,)) for part in ("weight", "bias")]


def filled(name: str, shape: tuple[int, ...], value: float) -> Row:
    """A tensor that the checkpoint lacks and the file needs."""

    def make() -> Tensor:
        return Tensor.computed(
            name, shape, lambda start, stop: np.full((stop - start, shape[-1]), value)
        )

    return Row(name, (), shape, make)
