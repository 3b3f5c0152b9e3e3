"""Checks each batch, finds room for it, and hands it to the native program."""

import os

import numpy as np

from ggufsmith import machine
from ggufsmith.container import F16, Floats, TensorType
from ggufsmith.errors import Error
from ggufsmith.graph import Graph
from ggufsmith.native.runner.binding import Kernels, Program, usable
from ggufsmith.runtime.backends.base import Backend, Batch, CacheContents
from ggufsmith.runtime.backends.checks import check_batch, check_shapes
from ggufsmith.runtime.backends.cpu.cache import PanelCache
from ggufsmith.runtime.backends.cpu.lowering import Lowering
from ggufsmith.runtime.backends.cpu.matrices import load_matrices
from ggufsmith.runtime.backends.cpu.memory import allocate, needing_memory
from ggufsmith.runtime.backends.cpu.program import lay_out_arena
from ggufsmith.runtime.backends.cpu.states import StateLayout, most_taken_back
from ggufsmith.runtime.backends.sources import source_rows


def instruction_sets() -> list[str]:
    """The kernels that this processor runs, best first. GGUFSMITH_ISA picks one by name."""
    return [kernels.name for kernels in usable()]


class CpuBackend(Backend):
    """A row's result is the same, bit for bit, with any threads, any other rows in its batch and
    any cutting of its text into steps."""

    is_batch_invariant = True

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        cache_type: TensorType = F16,
        context: int | None = None,
    ) -> None:
        """A cache keeps no spare room past `context`."""
        super().__init__(graph, cache_type)
        self._context = context
        self.threads = machine.thread_count(threads)
        self.kernels = _chosen_kernels()
        check_shapes(graph)
        self._layout = StateLayout(graph.recurrences, self.kernels.panel)
        with needing_memory(
            "the model's weights", "use --backend ggml, or convert it to a smaller type"
        ):
            matrices = load_matrices(graph.matrices(), self.kernels, self.threads)
            lowering = Lowering(graph, matrices, self.kernels, self._layout, self.in_blocks)
            self._arena_row_bytes = lay_out_arena(lowering.stages)
            self._program: Program | None = Program(self.kernels, lowering.stages, self.threads)
        self._sources = graph.sources
        self._selected = {value: lowering.slots[value].selected for value in lowering.external}
        self._attentions = lowering.cached
        self._arena = allocate(0)
        self._caches: dict[int, PanelCache] = {}
        self._states: dict[int, Floats] = {}
        self._scratch: list[PanelCache] = []  # one for each run, if no step leaves any to the next

    def _step(self, batch: Batch) -> list[Floats]:
        program = self._program
        if program is None:
            raise Error("the model is closed", "load it again")
        tokens, outputs = len(batch.tokens), np.ascontiguousarray(batch.outputs, np.int32)
        check_batch(batch, self._length_of if self._attentions else None)
        with needing_memory(f"{tokens} more tokens", "use a shorter context or fewer sequences"):
            buffers = {op.out: source_rows(op, batch) for op in self._sources}
            for value, selected in self._selected.items():
                if value not in buffers:
                    rows = len(outputs) if selected else tokens
                    buffers[value] = np.empty((rows, value.width), np.float32)
            if len(self._arena) < tokens * self._arena_row_bytes:
                self._arena = allocate(tokens * self._arena_row_bytes)
            runs = []
            caches = [self._cache_for(run.sequence, i) for i, run in enumerate(batch.runs)]
            for run, cache in zip(batch.runs, caches, strict=True):
                cache.length = run.start
                cache.reserve(run.count)
                states = self._states_of(run.sequence) if self.is_recurrent else None
                runs.append((run.start, run.count, cache.places, states))
            program.step(runs, outputs, [self._arena, *buffers.values()])
        for run, cache in zip(batch.runs, caches, strict=True):
            cache.length += run.count
        results = self.graph.results
        return [
            buffers[x].copy() if x in results[:i] else buffers[x] for i, x in enumerate(results)
        ]

    def _read_cache(self, sequence: int, firsts: list[int], length: int) -> CacheContents:
        return (self._caches.get(sequence) or self._new_cache()).read(firsts, length)

    def _write_cache(self, sequence: int, contents: CacheContents, length: int) -> None:
        cache = self._new_cache()
        with needing_memory("the saved KV cache", "use a shorter context or fewer sequences"):
            cache.write(contents, length)
        self._caches[sequence] = cache

    def _read_states(self, sequence: int, length: int) -> list[Floats]:
        with needing_memory("a copy of a sequence's state", "use fewer sequences"):
            return self._layout.read(self._states[sequence], length)

    def _write_states(self, sequence: int, states: list[Floats], length: int) -> None:
        with needing_memory("a sequence's state", "use fewer sequences"):
            self._layout.write(self._states_of(sequence), states, length)

    def _goes_back_in_place(self, length: int) -> int:
        return most_taken_back(length)

    def _release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)
        self._states.pop(sequence, None)

    def close(self) -> None:
        self._program = None
        self._arena = allocate(0)
        self._caches.clear()
        self._scratch.clear()
        self._states.clear()

    def _cache_for(self, sequence: int, place: int) -> PanelCache:
        """Of the run that has this place in its batch."""
        if not self.is_causal:
            self._scratch += [self._new_cache()] if place == len(self._scratch) else []
            return self._scratch[place]
        if sequence not in self._caches:
            self._caches[sequence] = self._new_cache()
        return self._caches[sequence]

    def _new_cache(self) -> PanelCache:
        return PanelCache(self._attentions, self.kernels.panel, self.in_blocks, self._context)

    def _states_of(self, sequence: int) -> Floats:
        if sequence not in self._states:
            self._states[sequence] = self._layout.allocate()
        return self._states[sequence]

    def _length_of(self, sequence: int) -> int:
        return self._caches[sequence].length if sequence in self._caches else 0


def _chosen_kernels() -> Kernels:
    name = os.environ.get("GGUFSMITH_ISA")
    for kernels in usable():
        if not name or kernels.name == name.lower():
            return kernels
    raise Error(f"GGUFSMITH_ISA is {name}, but this processor runs {', '.join(instruction_sets())}")
