"""The recurrences' states: a slot for each sequence, in a pool on each recurrence's device.

A graph reads and writes slots by index, so it does not depend on whose tokens it runs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ggufsmith.container import F32, Floats
from ggufsmith.graph.ops import DeltaRule, Recurrence
from ggufsmith.runtime.backends.base import Indices, Run
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import Handle
from ggufsmith.runtime.backends.ggml.memory import Arena, download, enlarged, upload
from ggufsmith.runtime.backends.recurrences import settled

_LARGEST_GROWTH = 4  # slots; one takes over 100 MB in a large model


class Group(NamedTuple):
    """Neighbouring runs of one length, which ggml's kernels take together."""

    runs: int
    length: int

    @property
    def tokens(self) -> int:
        return self.runs * self.length


class StatePool(NamedTuple):
    arena: Arena
    capacity: int  # slots
    rows: Handle  # F32, with a `slot_shape` for each slot


def groups_of(runs: Sequence[Run]) -> tuple[Group, ...]:
    return tuple(Group(len(list(same)), n) for n, same in groupby(run.count for run in runs))


def slot_shape(op: Recurrence) -> tuple[int, int]:
    """Each row holds one matrix of the state, transposed. A device shares a copy out among its
    threads by rows, so a delta rule has one for each head."""
    return op.shape if isinstance(op, DeltaRule) else (1, math.prod(op.shape))


class States:
    def __init__(self, homes: Mapping[Recurrence, Device], before_moving: Callable[[], None]):
        """`before_moving` must drop whatever points into `pools`."""
        self.pools: dict[Recurrence, StatePool] = {}
        self.slots_needed = 0  # the most that were ever asked for, granted or not
        self._homes, self._before_moving = homes, before_moving
        self._heights = {slot_shape(op)[0] for op in homes}
        self._slots: dict[int, int] = {}  # by sequence
        self._capacity = 0

    def claim(self, runs: Sequence[Run]) -> None:
        """Find a slot for each run's sequence, which is zero if the run starts at 0."""
        self._assign([run.sequence for run in runs])
        for run in runs:
            for op in self._homes if run.start == 0 else ():
                self._upload(op, run.sequence, np.zeros(op.shape, np.float32))

    def indices(self, runs: Sequence[Run]) -> Iterator[tuple[int, int, Indices]]:
        """For each group of claimed runs and each height of a slot, the rows of their slots."""
        for number, (_, same) in enumerate(groupby(runs, lambda run: run.count)):
            slots = np.array([[self._slots[run.sequence]] for run in same])
            for height in self._heights:
                yield number, height, (height * slots + np.arange(height)).astype(np.int32)

    def read(self, sequence: int) -> list[Floats]:
        states = []
        for op in self._homes:
            pool, stored = self.pools[op], np.empty(_matrices(op), np.float32)
            download(pool.arena.ggml, pool.rows, stored, self._slots[sequence] * stored.nbytes)
            count, rows, columns = stored.shape
            transposed = stored.reshape(count, columns, rows).swapaxes(1, 2)
            states.append(np.ascontiguousarray(transposed).reshape(op.shape))
        return states

    def write(self, sequence: int, states: Sequence[Floats]) -> None:
        self._assign([sequence])
        for op, state in zip(self._homes, states, strict=True):
            transposed = settled(op, state).reshape(_matrices(op)).swapaxes(1, 2)
            self._upload(op, sequence, np.ascontiguousarray(transposed, np.float32))

    def release(self, sequence: int) -> None:
        self._slots.pop(sequence, None)

    def close(self) -> None:
        while self.pools:
            self.pools.popitem()[1].arena.close()

    def _upload(self, op: Recurrence, sequence: int, stored: Floats) -> None:
        pool = self.pools[op]
        upload(pool.arena.ggml, pool.rows, stored, self._slots[sequence] * stored.nbytes)

    def _assign(self, sequences: Sequence[int]) -> None:
        if new := [sequence for sequence in sequences if sequence not in self._slots]:
            if (lacking := len(self._slots) + len(new) - self._capacity) > 0:
                self._grow(lacking)
            free = sorted(set(range(self._capacity)).difference(self._slots.values()))
            self._slots.update(zip(new, free, strict=False))

    def _grow(self, lacking: int) -> None:
        """Op by op, so that only one pool is ever held twice."""
        self._before_moving()
        capacity = self._capacity + max(lacking, min(self._capacity, _LARGEST_GROWTH))
        self.slots_needed = max(self.slots_needed, capacity)
        for op, device in self._homes.items():
            previous, (height, width) = self.pools.get(op), slot_shape(op)
            if previous is None or previous.capacity < capacity:  # a failed try got this far
                old = [previous.rows if previous else None]
                arena, (rows,) = enlarged(old, F32, capacity * height, width, device)
                self.pools[op] = StatePool(arena, capacity, rows)
                if previous:
                    previous.arena.close()
        self._capacity = capacity


def _matrices(op: Recurrence) -> tuple[int, int, int]:
    """The state's own shape, as a stack of the matrices that ggml wants transposed."""
    return (op.heads, op.head_width, op.head_width) if isinstance(op, DeltaRule) else (1, *op.shape)
