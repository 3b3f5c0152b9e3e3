"""One sequence's recurrent states, in the layouts that `struct run` in program.h describes."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.graph import ops
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.cpu.memory import LINE_BYTES, allocate
from ggufsmith.runtime.backends.recurrences import CHUNK

SPARE_ROWS = 8  # that a convolution keeps beyond its state, so that it can go back as far


def most_taken_back(length: int) -> int:
    """How far past `length` the states can run and still go back. A full chunk is folded in."""
    return min(SPARE_ROWS, CHUNK - 1 - length % CHUNK)


class _Ring:
    """A convolution's last rows, of which position p's lies at p % their number."""

    def __init__(self, op: ops.Recurrence) -> None:
        self._kept, self._rows = op.shape[0], op.shape[0] + SPARE_ROWS
        self.size = self._rows * op.shape[1]

    def read(self, data: Floats, length: int) -> Floats:
        return data.reshape(self._rows, -1)[self._places(length)]

    def write(self, data: Floats, state: Floats, length: int) -> None:
        data.reshape(self._rows, -1)[self._places(length)] = state

    def _places(self, length: int) -> list[int]:
        return [position % self._rows for position in range(length - self._kept, length)]


class _Chunked:
    """A delta rule's S as of the chunk's start, and the chunk's tokens so far."""

    def __init__(self, op: ops.DeltaRule, panel: int) -> None:
        self._heads, self._width, self._panel = op.heads, op.head_width, panel
        padded = round_up(op.head_width, panel)
        sizes = padded * op.head_width, round_up(CHUNK, panel) * op.head_width, padded * CHUNK
        self._ends = list(accumulate(sizes))
        self.size = op.heads * (self._ends[-1] + CHUNK)

    def read(self, data: Floats, length: int) -> Floats:
        width, pending = self._width, length % CHUNK
        state = np.empty((self._heads, width**2 + pending * (2 * width + 1)), np.float32)
        for ours, common in self._pairs(data, state):
            common[:] = ours[:, : common.shape[1], : common.shape[2]]
        return state

    def write(self, data: Floats, state: Floats, length: int) -> None:
        # A token with no key, no update and a decay of 1 changes nothing.
        heads = data.reshape(self._heads, -1)
        heads[:, self._ends[0] :], heads[:, self._ends[-1] :] = 0, 1
        for ours, common in self._pairs(data, state):
            ours[:, : common.shape[1], : common.shape[2]] = common

    def _pairs(self, data: Floats, state: Floats) -> list[tuple[Floats, Floats]]:
        """Views of each panel [heads, rows, columns], with its part of the common layout."""
        heads, width, panel = self._heads, self._width, self._panel
        matrix, keys, updates, decays = np.split(data.reshape(heads, -1), self._ends, 1)
        tokens = state[:, width**2 :].reshape(heads, -1, 2 * width + 1)
        pairs = [(decays[..., None], tokens[..., -1:])]
        for ours, rows, common in (
            (matrix, width, state[:, : width**2].reshape(heads, width, width)),
            (keys, width, tokens[..., :width].swapaxes(1, 2)),
            (updates, CHUNK, tokens[..., width:-1]),
        ):
            panels = ours.reshape(heads, -1, rows, panel).swapaxes(0, 1)
            pairs += [(x, common[..., i * panel :][..., :panel]) for i, x in enumerate(panels)]
        return pairs


class StateLayout:
    """Where each recurrence's state lies in the one array that a sequence has for them all."""

    def __init__(self, recurrences: Sequence[ops.Recurrence], panel: int) -> None:
        self._forms = [
            _Chunked(op, panel) if isinstance(op, ops.DeltaRule) else _Ring(op)
            for op in recurrences
        ]
        sizes = (round_up(form.size, LINE_BYTES // 4) for form in self._forms)
        *starts, size = accumulate(sizes, initial=0)
        self.nbytes = 4 * size
        self.starts = dict(zip(recurrences, starts, strict=True))  # in floats

    def allocate(self) -> Floats:
        return allocate(self.nbytes).view(np.float32)

    def read(self, data: Floats, length: int) -> list[Floats]:
        return [form.read(part, length) for form, part in self._parts(data)]

    def write(self, data: Floats, states: list[Floats], length: int) -> None:
        for (form, part), state in zip(self._parts(data), states, strict=True):
            form.write(part, state, length)

    def _parts(self, data: Floats) -> list[tuple[_Ring | _Chunked, Floats]]:
        pairs = zip(self._forms, self.starts.values(), strict=True)
        return [(form, data[start : start + form.size]) for form, start in pairs]
