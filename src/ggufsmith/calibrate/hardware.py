"""Where a sweep computes."""

from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ggufsmith.calibrate.products import computing_on, multiply
from ggufsmith.errors import warn
from ggufsmith.graph import Graph, Value, ops
from ggufsmith.machine import thread_count
from ggufsmith.runtime.backends import Backend, Placement, cache_type_named, open_backend
from ggufsmith.runtime.backends.numpy import NumpyBackend


class Hardware:
    """A GPU that torch has takes the large products. Unless a back end is named, those of the
    forward passes go there too, so that ggml is not needed."""

    def __init__(self, placement: Placement) -> None:
        self._threads, name = thread_count(placement.threads), str(placement.device or "cpu")
        self._device = torch_device(name.lower())
        self._only_torch = bool(self._device) and not placement.backend
        # For running the whole model.
        self.placement = replace(placement, device=None) if self._only_torch else placement
        if name.lower() != "cpu" and not self._device:
            warn(f"torch has no device {name}, so most of the calibration stays on the CPU")
        x = Value(1)
        self.open(Graph((ops.Input(x),), (x,))).close()  # which refuses what it cannot use

    def computing(self) -> AbstractContextManager[None]:
        return computing_on(self._threads, self._device)

    def open(self, graph: Graph) -> Backend:
        if self._only_torch:
            return NumpyBackend(graph, multiply, cache_type_named(self.placement.cache_type))
        return open_backend(graph, self.placement)


def torch_device(name: str) -> Any:
    """torch's name for a GPU that ggml calls cuda, cuda:1, cuda1, metal or gpu; or None."""
    if name == "cpu" or not find_spec("torch"):
        return None
    import torch

    family = name.rstrip("0123456789")
    family, number = family.removesuffix(":"), int(name[len(family) :] or 0)
    if family in ("cuda", "gpu") and number < torch.cuda.device_count():
        return torch.device("cuda", number)
    if family in ("metal", "mtl", "gpu") and torch.backends.mps.is_available():
        return torch.device("mps")
    return None
