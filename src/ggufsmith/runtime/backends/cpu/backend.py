"""Checks each batch, finds room for it, and hands it to the native program."""

import os

import numpy as np

from ggufsmith import machine
from ggufsmith.container.weights import Floats, Tensor
from ggufsmith.errors import Error
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.native.runner.binding import Kernels, Program, usable
from ggufsmith.quant.codec import decode
from ggufsmith.runtime.backends.base import Backend, Batch, CacheContents, Indices
from ggufsmith.runtime.backends.cpu.cache import Cache
from ggufsmith.runtime.backends.cpu.lowering import MOST_POSITIONS, Lowering
from ggufsmith.runtime.backends.cpu.matrices import load_matrices
from ggufsmith.runtime.backends.cpu.memory import allocate, needing_memory
from ggufsmith.runtime.backends.cpu.program import lay_out_arena
from ggufsmith.runtime.backends.cpu.shapes import check_shapes


def instruction_sets() -> list[str]:
    """The kernels that this processor runs, best first. GGUFSMITH_ISA picks one by name."""
    return [kernels.name for kernels in usable()]


class CpuBackend(Backend):
    """A row's result is the same, bit for bit, with any threads and any other rows in its batch."""

    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        super().__init__(graph)
        self.threads = machine.thread_count(threads)
        self.kernels = _chosen_kernels()
        check_shapes(graph)
        weights = [op.weight for op in graph.ops if isinstance(op, ops.Linear)]
        with needing_memory(
            "the model's weights", "convert it to a smaller type and run that file"
        ):
            matrices = load_matrices(weights, self.kernels, self.threads)
            lowering = Lowering(graph, matrices, self.kernels)
            self._arena_row_bytes = lay_out_arena(lowering.stages)
            self._program: Program | None = Program(self.kernels, lowering.stages, self.threads)
        self._sources = lowering.sources
        self._selected = {value: lowering.slots[value].selected for value in lowering.external}
        self._attentions = graph.attentions
        self._arena = allocate(0)
        self._caches: dict[int, Cache] = {}

    def step(self, batch: Batch) -> list[Floats]:
        program = self._program
        if program is None:
            raise Error("the model is closed; load it again")
        tokens, outputs = len(batch.tokens), np.ascontiguousarray(batch.outputs, np.int32)
        self._check(batch, outputs)
        with needing_memory(f"{tokens} more tokens", "use a shorter context or fewer sequences"):
            buffers = {op.out: _source(op, batch) for op in self._sources}
            for value, selected in self._selected.items():
                if value not in buffers:
                    rows = len(outputs) if selected else tokens
                    buffers[value] = np.empty((rows, value.width), np.float32)
            if len(self._arena) < tokens * self._arena_row_bytes:
                self._arena = allocate(tokens * self._arena_row_bytes)
            runs = []
            for run in batch.runs:
                cache = self._caches.get(run.sequence) or self._new_cache(run.sequence)
                cache.length = run.start
                cache.reserve(run.start + run.count)
                runs.append((run.start, run.count, cache.capacity, cache.addresses))
            program.step(runs, outputs, [self._arena, *buffers.values()])
        for run in batch.runs:
            self._caches[run.sequence].length += run.count
        results = self.graph.results
        return [
            buffers[x].copy() if x in results[:i] else buffers[x] for i, x in enumerate(results)
        ]

    def read_cache(self, sequence: int, length: int) -> CacheContents:
        cache = self._caches.get(sequence) or Cache(self._attentions, self.kernels.panel)
        return cache.read(length)

    def write_cache(self, sequence: int, contents: CacheContents) -> None:
        cache = Cache(self._attentions, self.kernels.panel)
        with needing_memory("the saved KV cache", "use a shorter context or fewer sequences"):
            cache.write(contents)
        self._caches[sequence] = cache

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def close(self) -> None:
        self._program = None
        self._arena = allocate(0)
        self._caches.clear()

    def _new_cache(self, sequence: int) -> Cache:
        self._caches[sequence] = Cache(self._attentions, self.kernels.panel)
        return self._caches[sequence]

    def _check(self, batch: Batch, outputs: Indices) -> None:
        tokens, runs = len(batch.tokens), batch.runs
        if not runs or sum(run.count for run in runs) != tokens or tokens > MOST_POSITIONS:
            raise Error(f"the runs of a batch do not add up to its {tokens} tokens")
        if len({run.sequence for run in runs}) < len(runs):
            raise Error("a batch has two runs of one sequence")
        for sequence, start, count in runs:
            held = self._caches[sequence].length if sequence in self._caches else 0
            latest = held if self._attentions else start
            if not (0 <= start <= latest and 0 < count <= MOST_POSITIONS - start):
                raise Error(
                    f"cannot run {count} tokens from position {start} of a sequence of {held}"
                )
        if outputs.ndim != 1 or not all(0 <= row < tokens for row in outputs.tolist()):
            raise Error(f"a batch of {tokens} tokens asks for a row that it does not have")
        if len(outputs) > tokens:
            raise Error(f"a batch of {tokens} tokens asks for {len(outputs)} rows")


def _chosen_kernels() -> Kernels:
    name = os.environ.get("GGUFSMITH_ISA")
    for kernels in usable():
        if not name or kernels.name == name.lower():
            return kernels
    raise Error(f"GGUFSMITH_ISA is {name}, but this processor runs {', '.join(instruction_sets())}")


def _source(op: ops.Input | ops.Embed, batch: Batch) -> Floats:
    if isinstance(op, ops.Embed):
        return _look_up(op.table, batch.tokens if op.by == "token" else batch.positions(), op.by)
    shape = len(batch.tokens), op.out.width
    if batch.hidden is None or batch.hidden.shape != shape:
        raise Error(f"this part of a model needs hidden states of shape {shape}")
    return np.array(batch.hidden, np.float32, order="C")


def _look_up(table: Tensor, indices: Indices, what: str) -> Floats:
    """By `read`, so that a table is never resident: a tied one is held only as the head."""
    rows = indices.tolist()
    stored = {}
    for row in set(rows):
        if not 0 <= row < table.rows:
            raise Error(f"{what} {row} is outside {table.name}, which has {table.rows} rows")
        stored[row] = table.read(row, row + 1)
    values = decode(np.concatenate([stored[row] for row in rows]), table.type)
    return np.ascontiguousarray(values, np.float32).reshape(len(rows), table.width)
