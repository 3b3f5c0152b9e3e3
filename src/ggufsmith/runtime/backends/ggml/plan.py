"""Graphs that are ready to run, kept by shape."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import Floats
from ggufsmith.errors import Error
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Handle
from ggufsmith.runtime.backends.ggml.lowering import LoadedGraph, Lowered, Shape
from ggufsmith.runtime.backends.ggml.memory import DeviceFull, download, upload
from ggufsmith.runtime.backends.ggml.nodes import Nodes

_SUCCESS, _ALLOCATION_FAILED = 0, -2  # enum ggml_status
_MOST_PLANS = 8
_FEW_TOKENS = 16  # plans up to this size have little scratch memory


class Plan:
    """A ggml graph, with its nodes assigned to devices and its scratch memory allocated."""

    def __init__(self, loaded: LoadedGraph, shape: Shape, streams: Mapping[Device, Handle]) -> None:
        """`streams` holds an open ggml_backend for each device, the CPU's last."""
        ggml = self._ggml = loaded.ggml
        self._device = next(iter(streams))
        handles = (c_void_p * len(streams))(*streams.values())
        with ExitStack() as owned:
            size = loaded.most_tensors(shape)
            self._scheduler = ggml.backend_sched_new(
                handles, None, len(streams), size, False, False
            )
            owned.callback(ggml.backend_sched_free, self._scheduler)
            reserved = ggml.release >= (1, 0) or self._reserve(
                Lowered(loaded, shape).nodes, streams
            )
            self._lowered = Lowered(loaded, shape)
            owned.enter_context(self._lowered.nodes.arena)
            self._graph = self._lowered.nodes.graph
            self._pin(self._lowered.nodes, streams)
            if not (reserved and ggml.backend_sched_alloc_graph(self._scheduler, self._graph)):
                raise DeviceFull(self._device)
            self.close = owned.pop_all().close

    def run(self, inputs: Mapping[Hashable, NDArray[Any]], results: Sequence[Floats]) -> None:
        for name, tensor in self._lowered.nodes.inputs.items():
            upload(self._ggml, tensor, inputs[name])
        status = self._ggml.backend_sched_graph_compute(self._scheduler, self._graph)
        if status == _ALLOCATION_FAILED:
            raise DeviceFull(self._device)
        if status != _SUCCESS:
            raise Error(f"ggml failed on {self._device.name}", "try another --device or --backend")
        for source, result in zip(self._lowered.results, results, strict=True):
            if source is not None:
                download(self._ggml, source, result)

    def overflowed(self, results: Sequence[Floats]) -> bool:
        """In the last run. Whatever precision is asked for, CUDA's and Vulkan's flash attention
        sum the values in F16. The next product spreads an infinity over every column."""
        if not self._lowered.may_overflow:
            return False
        columns = [result[:, 0] for result in results]
        if witness := self._lowered.witness:
            columns.append(np.empty(self._ggml.nbytes(witness) // 4, np.float32))
            download(self._ggml, witness, columns[-1])
        return not all(np.isfinite(column).all() for column in columns)

    def _reserve(self, trial: Nodes, streams: Mapping[Device, Handle]) -> bool:
        """Before ggml 1.0, allocating crashes when memory runs out, while reserving says so. But
        reserving rewires the graph that it is given, so it gets one of its own."""
        with trial.arena:
            self._pin(trial, streams)
            return bool(self._ggml.backend_sched_reserve(self._scheduler, trial.graph))

    def _pin(self, nodes: Nodes, streams: Mapping[Device, Handle]) -> None:
        for node, device in nodes.pinned.items():
            self._ggml.backend_sched_set_tensor_backend(self._scheduler, node, streams[device])


class Plans:
    """The plans used last. Only one of them is for many tokens, which bounds scratch memory."""

    def __init__(self) -> None:
        self._plans: dict[Shape, Plan] = {}  # the latest last

    def get(self, loaded: LoadedGraph, shape: Shape, streams: Mapping[Device, Handle]) -> Plan:
        plan = self._plans.pop(shape, None)
        if plan is None:
            for age, other in enumerate(reversed(list(self._plans)), 1):
                if age >= _MOST_PLANS or min(shape.tokens, other.tokens) > _FEW_TOKENS:
                    self._plans.pop(other).close()
            plan = Plan(loaded, shape, streams)
        self._plans[shape] = plan
        return plan

    def clear(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()
