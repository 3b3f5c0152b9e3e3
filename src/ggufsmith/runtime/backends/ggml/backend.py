"""The back end itself: it chooses a device for each layer, and feeds batches to plans."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_int, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import F16, Floats, TensorType
from ggufsmith.errors import Error, warn
from ggufsmith.forks import after_fork, survived_a_fork
from ggufsmith.graph import Graph, ops
from ggufsmith.machine import thread_count
from ggufsmith.runtime.backends.base import Backend, Batch, CacheContents, Placement, Run
from ggufsmith.runtime.backends.blocks import BLOCK_WIDTH
from ggufsmith.runtime.backends.checks import check_batch, check_shapes
from ggufsmith.runtime.backends.ggml.cache import Cache
from ggufsmith.runtime.backends.ggml.devices import Device, choose_device
from ggufsmith.runtime.backends.ggml.interrupt import Interrupter, Made
from ggufsmith.runtime.backends.ggml.layers import (
    LONG_PIECE_TOKENS,
    PIECE_TOKENS,
    LongPieces,
    layers_that_fit,
    split_layers,
    stays_on_cpu,
)
from ggufsmith.runtime.backends.ggml.library import Handle
from ggufsmith.runtime.backends.ggml.limits import check_library, check_limits, in_known_types
from ggufsmith.runtime.backends.ggml.lowering import LoadedGraph, Shape
from ggufsmith.runtime.backends.ggml.memory import DeviceFull
from ggufsmith.runtime.backends.ggml.plan import Plans
from ggufsmith.runtime.backends.ggml.recurrent import has_kernel
from ggufsmith.runtime.backends.ggml.states import States, groups_of
from ggufsmith.runtime.backends.ggml.weights import LoadedWeights, decodes
from ggufsmith.runtime.backends.sources import source_rows, stored_rows

_FLASH_VARIABLE = "GGUFSMITH_FLASH_ATTENTION"
_PLANNED_TOKENS = 4096  # the cache that "as many layers as fit" leaves room for by default
_QUICK_TOKENS = 16  # a step of no more is over before anyone waits for Ctrl-C
# Each group of runs adds nodes to every recurrence, and two inputs to the graph. Older versions of
# ggml take 30 inputs to a device at once.
_MOST_GROUPS = 8


class GgmlBackend(Backend):
    """The first `gpu_layers` layers run on `device`, and the rest on ggml's CPU device."""

    def __init__(self, graph: Graph, placement: Placement, cache_type: TensorType = F16) -> None:
        selected = check_shapes(graph)
        super().__init__(graph, cache_type)
        check_limits(graph)
        threads, asked = thread_count(placement.threads), placement.gpu_layers
        self.device = choose_device(placement.device or ("gpu" if asked else None))
        self.device.refuse_if_inherited()
        cpu = choose_device("cpu")
        check_library(graph, cpu.ggml)
        graph = in_known_types(graph, self.device)
        left = (op.head_width for op in graph.attentions if op not in self.in_blocks)
        if cache_type.quantized and self.is_causal and (width := next(left, 0)):
            warn(
                f"ggml's q8_0 needs heads of a multiple of {BLOCK_WIDTH} columns, so those of "
                f"{width} keep an f16 cache; --backend cpu takes any width"
            )
        self._sources = graph.sources
        self._cpu_experts = placement.cpu_experts
        self._layers = split_layers(graph)
        self._planned_tokens = placement.context or _PLANNED_TOKENS
        self._free_at_start = self.device.memory()[0]
        self.gpu_layers = self._count_gpu_layers(asked)
        homes = self._choose_homes(cpu)
        self._long_pieces = None
        if all(home.is_gpu for home in homes.values()):
            self._long_pieces, self.most_step_tokens = LongPieces(graph), LONG_PIECE_TOKENS
        shared = (op for op in graph.ops if isinstance(op, ops.SharedAttention))
        self._selected_windows = {op.owner.window for op in shared if op.out in selected}

        self._flash = os.environ.get(_FLASH_VARIABLE) != "0"
        self._plans = Plans()
        self._cache = Cache(
            {op: homes[op] for op in graph.attentions}, self.in_blocks, self._plans.clear
        )
        self._states = States({op: homes[op] for op in graph.recurrences}, self._plans.clear)
        self._lock = threading.Lock()  # the interpreter may exit while another thread steps
        with ExitStack() as owned:
            used = [self.device, cpu] if self.gpu_layers else [cpu]
            self._streams = {each: _open(each, threads, owned) for each in used}
            self._interrupter = Interrupter(cpu, self._streams[cpu])
            if self._interrupter.works and not self.gpu_layers:
                self.least_prompt_tokens = PIECE_TOKENS  # its kernels are much slower on fewer
            with self._refusing_when_full():
                weights = self._compute(lambda: LoadedWeights(homes, self.in_blocks, cpu, owned))
            kept = self._cache, self._states
            lookups = (op for op in graph.sources if isinstance(op, ops.Embed))
            stored = {op for op in lookups if decodes(homes[op], op.table)}
            self._loaded = LoadedGraph(cpu.ggml, graph, homes, weights, *kept, selected, stored)
            owned.callback(self._states.close)
            owned.callback(self._cache.close)
            owned.callback(self._plans.clear)
            self._free = weakref.finalize(self, _free, owned.pop_all(), self._lock)
        after_fork(self, GgmlBackend._abandon_if_unusable)

    def _step(self, batch: Batch) -> list[Floats]:
        with self._working():
            check_batch(batch, self._cache.length if self._cache.pools else None)
            if (np.diff(batch.outputs) < 0).any():
                raise Error("the outputs of a batch are not in ascending order")
            sources = dict(self._source(op, batch) for op in self._sources)
            positions = batch.positions()
            chosen = [value in self._loaded.selected for value in self.graph.results]
            results = [
                np.empty((len(batch.outputs if few else batch.tokens), value.width), np.float32)
                for value, few in zip(self.graph.results, chosen, strict=True)
            ]
            most = self._piece_tokens(len(batch.tokens))
            for rows, outputs, runs in _pieces(batch, most, self.is_recurrent, self.is_causal):
                inputs: dict[Hashable, NDArray[Any]] = {x: sources[x][rows] for x in sources}
                inputs["every row"] = np.arange(rows.stop - rows.start, dtype=np.int32)
                inputs["positions", False] = positions[rows]
                inputs["positions", True] = positions[batch.outputs[outputs]]
                inputs["outputs"] = (batch.outputs[outputs] - rows.start).astype(np.int32)
                parts = zip(results, chosen, strict=True)
                self._run(runs, inputs, [result[outputs if few else rows] for result, few in parts])
            return results

    def _source(self, op: ops.Source, batch: Batch) -> tuple[Hashable, NDArray[Any]]:
        """The name of its input, and a row for each token."""
        mapped = self._long_pieces is not None  # then little else takes the host's memory
        if isinstance(op, ops.Embed) and op in self._loaded.sent_stored:
            distinct, places = stored_rows(op, batch, mapped)
            return ("stored", op.out), distinct.take(places, axis=0)
        return op.out, source_rows(op, batch, mapped)

    def _read_cache(self, sequence: int, firsts: list[int], length: int) -> CacheContents:
        with self._working():
            return self._cache.read(sequence, firsts, length)

    def _write_cache(self, sequence: int, contents: CacheContents, length: int) -> None:
        with self._working():
            self._cache.write(sequence, contents, length)

    def _read_states(self, sequence: int, length: int) -> list[Floats]:
        with self._working():
            return self._states.read(sequence)

    def _write_states(self, sequence: int, states: list[Floats], length: int) -> None:
        with self._working():
            self._states.write(sequence, states)

    def _can_hold_blocks(self, op: ops.Attention) -> bool:
        return op.head_width % BLOCK_WIDTH == 0

    def _release(self, sequence: int) -> None:
        self._cache.release(sequence)
        self._states.release(sequence)

    def close(self) -> None:
        self._free()

    def _piece_tokens(self, tokens: int) -> int:
        long = self._long_pieces if tokens > PIECE_TOKENS else None
        has_room = long and long.fit(self.device.memory()[0], self._cache.cells_needed)
        return LONG_PIECE_TOKENS if has_room else PIECE_TOKENS

    def _run(
        self, runs: Sequence[Run], inputs: dict[Hashable, NDArray[Any]], results: list[Floats]
    ) -> None:
        spans = {}
        for window, pool in self._cache.pools.items():
            inputs["cells", window] = np.concatenate([pool.claim(run) for run in runs])
            spans[window], mask = pool.mask(runs)
            inputs["mask", window, False] = mask
            if window in self._selected_windows:
                inputs["mask", window, True] = mask[inputs["outputs"]]
        if self.is_recurrent:
            self._states.claim(runs)
            for group, height, rows in self._states.indices(runs):
                inputs["slots", group, height] = rows
        outputs = len(inputs["outputs"]) if self._loaded.selected else 0
        groups = groups_of(runs) if self.is_recurrent else ()
        tokens = sum(run.count for run in runs)
        shape = Shape(tokens, outputs, tuple(spans.items()), groups, self._flash)
        plan = self._plans.get(self._loaded, shape, self._streams)
        long = tokens > _QUICK_TOKENS and not self.gpu_layers
        self._compute(lambda: plan.run(inputs, results), interruptible=long)
        if plan.overflowed(results):
            self._give_up_flash()
            plan = self._plans.get(self._loaded, shape._replace(flash=False), self._streams)
            self._compute(lambda: plan.run(inputs, results))  # into the same cells

    def _give_up_flash(self) -> None:
        cause = f"a step on {self.device.name} is not finite, as when flash attention overflows"
        if self.is_recurrent:  # its states have moved on, so the step cannot run again
            raise Error(cause, f"set {_FLASH_VARIABLE}=0 and load the model again")
        warn(f"{cause}; plain attention takes over, which is slower")
        self._flash = False

    def _compute(self, work: Callable[[], Made], interruptible: bool = False) -> Made:
        """GNU OpenMP keeps a team for each thread, and after a fork waits for the dead one."""
        return self._interrupter.run(work) if interruptible or survived_a_fork() else work()

    def _abandon_if_unusable(self) -> None:
        """In a forked child, free neither the parent's GPU memory nor what is half changed."""
        if self.gpu_layers or self._lock.locked():
            self._free.detach()
            self._lock = threading.Lock()

    def _choose_homes(self, cpu: Device) -> dict[ops.Op, Device]:
        """The device that holds each op's weights, and its cache or its states."""
        homes = {
            op: cpu if i >= self.gpu_layers or stays_on_cpu(op, self._cpu_experts) else self.device
            for i, layer in enumerate(self._layers)
            for op in layer.ops
        }
        on_gpu = (op for op in self.graph.recurrences if homes[op].is_gpu)
        if stranded := [op for op in on_gpu if not has_kernel(self.device, op)]:
            name = self.device.name
            warn(
                f"{name} has no kernel for recurrent layers of this size; the CPU runs them instead"
            )
        return homes | dict.fromkeys(stranded, cpu)

    def _count_gpu_layers(self, asked: int | None) -> int:
        name, layers = self.device.name, len(self._layers)
        if not self.device.is_gpu:
            if asked:
                raise Error(f"--gpu-layers needs a GPU, not --device {name}", "leave one out")
            return 0
        if asked is not None:
            return min(asked, layers)
        fitting = self._layers_that_fit(self._planned_tokens)
        room = f"{name} has {self._free_at_start / 1e9:.1f} GB free"
        if fitting == 0:
            raise Error(f"{room}, too little for one layer", "free some, or use --device cpu")
        if fitting < layers:
            hint = "; --cpu-experts makes room for more" if self._has_gpu_experts else ""
            warn(f"{room}, enough for {fitting} of {layers} layers; the rest run on the CPU{hint}")
        return fitting

    @property
    def _has_gpu_experts(self) -> bool:
        return not self._cpu_experts and any(stays_on_cpu(op, True) for op in self.graph.ops)

    def _layers_that_fit(self, cached_tokens: int, sequences: int = 1) -> int:
        family, free = self.device.family, self._free_at_start
        return layers_that_fit(
            self._layers, family, free, cached_tokens, self._cpu_experts, sequences, self.in_blocks
        )

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, self._refusing_when_full():
            if not self._free.alive:
                self.device.refuse_if_inherited()
                raise Error("the model is closed", "load it again")
            yield

    @contextmanager
    def _refusing_when_full(self) -> Iterator[None]:
        try:
            yield
        except DeviceFull as full:
            way_out = "use a smaller type or a shorter context"
            if full.device.is_gpu:
                tokens = max(self._planned_tokens, self._cache.cells_needed)
                fitting = self._layers_that_fit(tokens, max(1, self._states.slots_needed))
                way_out = f"try --gpu-layers {min(fitting, self.gpu_layers - 1)}, or {way_out}"
            raise Error(f"{full.device.name} is out of memory", way_out) from None


def _pieces(
    batch: Batch, most_tokens: int, is_recurrent: bool, is_causal: bool
) -> Iterator[tuple[slice, slice, list[Run]]]:
    """Which of the batch's tokens and of its outputs each piece has, and the runs of those."""
    first = 0
    while first < len(batch.tokens):
        runs = []
        for run, rows in batch.spans():
            start, stop = max(rows.start, first), min(rows.stop, first + most_tokens)
            if not is_causal and stop < rows.stop:  # whole in this piece, or else in the next
                stop = rows.stop if start == first else start
            if start < stop:
                runs.append(Run(run.sequence, run.start + start - rows.start, stop - start))
        if is_recurrent:
            del runs[sum(group.runs for group in groups_of(runs)[:_MOST_GROUPS]) :]
        end = first + sum(run.count for run in runs)
        outputs = np.searchsorted(batch.outputs, [first, end]).tolist()
        yield slice(first, end), slice(*outputs), runs
        first = end


def _open(device: Device, threads: int, owner: ExitStack) -> Handle:
    ggml = device.ggml
    stream = ggml.backend_dev_init(device.handle, None)
    if not stream:
        raise Error(f"{device.name} cannot be started", "check its driver, or use another --device")
    owner.callback(ggml.backend_free, stream)
    if set_threads := ggml.extension(device.handle, "set_n_threads", None, c_void_p, c_int):
        set_threads(stream, threads)
    return Handle(stream)


def _free(owned: ExitStack, lock: threading.Lock) -> None:
    with lock:
        owned.close()
