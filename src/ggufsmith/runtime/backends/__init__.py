"""The back ends, which execute a graph."""

from ggufsmith.errors import Error
from ggufsmith.graph import Graph
from ggufsmith.quantities import checked
from ggufsmith.runtime.backends.base import Backend, Batch, CacheContents, Indices, Placement, Run

__all__ = ["Backend", "Batch", "CacheContents", "Indices", "Placement", "Run", "open_backend"]


def open_backend(graph: Graph, placement: Placement) -> Backend:
    if not isinstance(placement.device, str | None):
        raise Error(f"device cannot be {placement.device!r:.40}", "give a name such as 'cuda:0'")
    if placement.gpu_layers is not None:
        checked("--gpu-layers", placement.gpu_layers, int, 0)
    if not isinstance(placement.cpu_experts, bool):
        raise Error(f"cpu_experts cannot be {placement.cpu_experts!r:.40}", "give True or False")
    if placement.cache_type not in (None, "f16"):
        raise Error(f"the KV cache cannot have the type {placement.cache_type!r:.40}", "choose f16")
    wants_gpu = bool(placement.gpu_layers) or (placement.device or "cpu").lower() != "cpu"
    name = placement.backend or ("ggml" if wants_gpu or placement.cpu_experts else "cpu")
    if name == "ggml":
        from ggufsmith.runtime.backends.ggml import GgmlBackend

        return GgmlBackend(graph, placement)
    if name not in ("cpu", "numpy"):
        raise Error(f"unknown back end {name!r}", "choose cpu, numpy or ggml")
    if wants_gpu:
        raise Error(f"the {name} back end cannot use a GPU", "leave --backend out, or choose ggml")
    if name == "cpu":
        from ggufsmith.runtime.backends.cpu import CpuBackend

        return CpuBackend(graph, placement.threads)
    from ggufsmith.runtime.backends.numpy import NumpyBackend

    return NumpyBackend(graph)
