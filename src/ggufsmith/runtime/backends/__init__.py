"""The back ends, which execute a graph."""

from dataclasses import dataclass

from ggufsmith.errors import Error
from ggufsmith.graph.graph import Graph
from ggufsmith.runtime.backends.base import Backend


@dataclass(frozen=True)
class Placement:
    """Where a graph runs. Whatever is None gets the best choice for this machine."""

    backend: str | None = None
    threads: int | None = None
    device: str | None = None
    gpu_layers: int | None = None


def open_backend(graph: Graph, placement: Placement) -> Backend:
    if placement.backend in (None, "cpu"):
        from ggufsmith.runtime.backends.cpu import CpuBackend

        return CpuBackend(graph, placement.threads)
    if placement.backend == "numpy":
        from ggufsmith.runtime.backends.numpy import NumpyBackend

        return NumpyBackend(graph)
    raise Error(f"unknown back end {placement.backend!r}; choose cpu or numpy")
