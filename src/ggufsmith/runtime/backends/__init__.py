"""The back ends, which execute a graph."""

from ggufsmith.container.types import F16, Q8_0, TensorType
from ggufsmith.errors import Error
from ggufsmith.graph import Graph
from ggufsmith.quantities import checked
from ggufsmith.runtime.backends.base import Backend, Batch, CacheContents, Indices, Placement, Run

__all__ = [
    "Backend",
    "Batch",
    "CacheContents",
    "Indices",
    "Placement",
    "Run",
    "cache_type_named",
    "open_backend",
]


def open_backend(graph: Graph, placement: Placement) -> Backend:
    if not isinstance(placement.device, str | None):
        raise Error(f"device cannot be {placement.device!r:.40}", "give a name such as 'cuda:0'")
    if placement.gpu_layers is not None:
        checked("--gpu-layers", placement.gpu_layers, int, 0)
    if not isinstance(placement.cpu_experts, bool):
        raise Error(f"cpu_experts cannot be {placement.cpu_experts!r:.40}", "give True or False")
    cache_type = cache_type_named(placement.cache_type)
    wants_gpu = bool(placement.gpu_layers) or (placement.device or "cpu").lower() != "cpu"
    name = placement.backend or ("ggml" if wants_gpu or placement.cpu_experts else "cpu")
    if name == "ggml":
        from ggufsmith.runtime.backends.ggml import GgmlBackend

        return GgmlBackend(graph, placement, cache_type)
    if name not in ("cpu", "numpy"):
        raise Error(f"unknown back end {name!r}", "choose cpu, numpy or ggml")
    if wants_gpu:
        raise Error(f"the {name} back end cannot use a GPU", "leave --backend out, or choose ggml")
    if name == "cpu":
        from ggufsmith.runtime.backends.cpu import CpuBackend

        return CpuBackend(graph, placement.threads, cache_type, placement.context)
    from ggufsmith.runtime.backends.numpy import NumpyBackend

    return NumpyBackend(graph, cache_type=cache_type)


def cache_type_named(name: str | None) -> TensorType:
    for type in F16, Q8_0:
        if name is None or (isinstance(name, str) and name.upper() == type.name):
            return type
    raise Error(f"the KV cache cannot have the type {name!r:.40}", "choose f16 or q8_0")
