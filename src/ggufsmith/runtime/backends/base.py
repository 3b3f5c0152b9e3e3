"""The contract between the runtime and a back end."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import Floats
from ggufsmith.container.types import F16, Q8_0, TensorType
from ggufsmith.errors import Error
from ggufsmith.graph import Graph
from ggufsmith.graph.ops import REWIND, Attention
from ggufsmith.runtime.backends.blocks import BLOCK, block_count, converted
from ggufsmith.runtime.backends.history import Histories
from ggufsmith.runtime.backends.recurrences import state_fits
from ggufsmith.runtime.backends.snapshots import Snapshots, most_snapshots
from ggufsmith.runtime.closable import Closable
from ggufsmith.runtime.pace import MOST_STEP_TOKENS

Indices = NDArray[np.int32]
# For each attention, the keys and values of a sequence's last positions: [2, positions, width],
# in the back end's `cache_dtype`, or [2, positions, blocks] of blocks.py. One without a window has
# them all. Then each recurrence's state after those positions, in float32.
CacheContents = list[NDArray[Any]]
Form = tuple[tuple[int, ...], np.dtype[Any]]  # an array's shape and dtype


@dataclass(frozen=True)
class Placement:
    """Where a graph runs. Whatever is None gets the best choice for this machine."""

    backend: str | None = None
    threads: int | None = None
    device: str | None = None
    gpu_layers: int | None = None
    context: int | None = None  # tokens of KV cache to leave room for on a GPU
    cpu_experts: bool = False  # they stay on the CPU, whatever device their layer has
    cache_type: str | None = None  # of keys and values; by default f16


class Run(NamedTuple):
    """`count` tokens of one sequence, at the positions from `start` on."""

    sequence: int
    start: int
    count: int  # type: ignore[assignment]  # hides tuple.count


@dataclass(frozen=True)
class Batch:
    """Runs laid end to end, without padding. A sequence has at most one run in a batch."""

    tokens: Indices  # [tokens]
    runs: Sequence[Run]
    outputs: Indices  # ascending rows of `tokens`; only the Outputs op reads them
    hidden: Floats | None = None  # [tokens, width]; only the Input op reads it
    # By sequence, where its text does not end with the run. Tokens past its end are guesses.
    text_lengths: Mapping[int, int] = field(default_factory=dict)

    def text_length(self, run: Run) -> int:
        return self.text_lengths.get(run.sequence, run.start + run.count)

    def spans(self) -> Iterator[tuple[Run, slice]]:
        """Each run, with its rows."""
        first = 0
        for run in self.runs:
            yield run, slice(first, first + run.count)
            first += run.count

    def positions(self) -> Indices:
        spans = [np.arange(run.start, run.start + run.count, dtype=np.int32) for run in self.runs]
        return np.concatenate(spans)

    @classmethod
    def whole(
        cls, tokens: Sequence[int] | Indices, start: int = 0, hidden: Floats | None = None
    ) -> "Batch":
        """One run of sequence 0, with a result for every token."""
        ids = np.asarray(tokens, np.int32)
        return cls(ids, [Run(0, start, len(ids))], np.arange(len(ids), dtype=np.int32), hidden)


class Backend(Closable):
    """Executes one graph, and owns the bytes of its KV cache. One thread calls it at a time.

    A sequence is any integer that the caller picks. Its cache appears with its first run and grows
    on demand. The caller keeps the books: a run starts at or before the end of what its sequence
    holds, and whatever lay from there on is forgotten, which is all that rewinding takes. Where
    `resumes` says no, the run must start at the `resume_point`.
    """

    cache_dtype: type[np.floating] = np.float16  # of the keys and values that are not in blocks
    # A prompt that holds nobody up gets steps this long. Ctrl-C must be able to end such a step.
    least_prompt_tokens = 0
    most_step_tokens = MOST_STEP_TOKENS  # of prompts, in one step
    is_batch_invariant = False  # whether no bit of a row's result depends on the other rows

    def __init__(self, graph: Graph, cache_type: TensorType = F16) -> None:
        self.graph = graph
        # An encoder keeps nothing from one step to the next, so rounding would gain it nothing.
        wanted = graph.attentions if cache_type == Q8_0 and graph.is_causal else []
        self.in_blocks = frozenset(filter(self._can_hold_blocks, wanted))
        self.is_causal = graph.is_causal
        self._histories = Histories(graph)
        self._snapshots: dict[int, Snapshots] = {}  # by sequence, if the graph has recurrences
        self._recurrent_bytes = 4 * sum(math.prod(op.shape) for op in graph.recurrences)
        # Each step asks for sizes, and a model's attentions are of very few kinds.
        kinds = {op.window: op for op in graph.attentions}
        self._position_bytes: Counter[Attention] = Counter()  # of all that have this one's window
        for op in graph.attentions:
            dtype = self._dtype_of(op)
            self._position_bytes[kinds[op.window]] += 2 * _row_length(op, dtype) * dtype.itemsize
        tensors = (tensor for op in graph.ops for tensor in op.tensors().values())
        self._file_checks = {tensor.check_mapped for tensor in tensors if tensor.check_mapped}

    @property
    def is_recurrent(self) -> bool:
        return self._recurrent_bytes > 0

    @property
    def position_bytes(self) -> int:
        """What one more position of a short sequence takes."""
        return self.cache_bytes(1) - self.cache_bytes(0)

    def cache_bytes(self, positions: int) -> int:
        """Of one sequence of this length, with as many snapshots as it may have."""
        sizes = self._position_bytes.items()
        cached = sum(each * op.state_shape(positions)[1] for op, each in sizes)
        return cached + (1 + most_snapshots(positions)) * self._recurrent_bytes

    def resumes(self, sequence: int, start: int, text_length: int) -> bool:
        """Whether a text of this length can go on from `start` with what the sequence holds."""
        return self.resume_point(sequence, start, text_length) == start

    def resume_point(self, sequence: int, most: int, text_length: int) -> int:
        """The last position up to `most` that it can go on from, which may be 0."""
        if not self.is_causal:
            return 0
        if self.is_recurrent:
            most = self._snapshots[sequence].nearest(most) if sequence in self._snapshots else 0
        return most if self._histories.resumes(sequence, most, text_length) else 0

    def most_guesses(self, sequence: int, text_length: int) -> int:
        """How many tokens may run past the end of a text, in one step or in several. Each gets the
        result that it would get as the text's last, and taking them back costs no long replay."""
        most = min(REWIND - 1, self._histories.headroom(text_length))
        if not self.is_recurrent:
            return most
        if (in_place := self._goes_back_in_place(text_length)) is not None:
            return min(most, in_place)
        held = self._snapshots.get(sequence)
        return most if held and held.has_room_before_guesses(text_length - 1) else 0

    @property
    def replays_after_wrong_guesses(self) -> bool:
        """Whether it then resumes only from the start of their run, or of their first run."""
        return self.is_recurrent and self._goes_back_in_place(0) is None

    def keep_snapshot(self, sequence: int, position: int, branches: bool) -> None:
        """Offer a resume point to keep, where the sequence stands now. One at which a later text
        probably `branches` off is taken more readily, and lasts longer."""
        if held := self._snapshots.get(sequence):
            held.offer(position, branches, lambda: self._read_states(sequence, position))

    def hold_snapshot(self, sequence: int, position: int) -> None:
        """The last one up to here outlasts all others, until another is held."""
        if sequence in self._snapshots:
            self._snapshots[sequence].held = position

    def share_snapshots(self, source: int, sequence: int) -> None:
        """With a sequence that was just written with what was read from `source`."""
        if source in self._snapshots and sequence in self._snapshots:
            self._snapshots[sequence].inherit(self._snapshots[source])

    def check_files(self) -> None:
        """Raise if a file that the weights may be mapped from was written to."""
        for check in self._file_checks:
            check()

    def step(self, batch: Batch) -> list[Floats]:
        """Run the graph, and return a new array for each of its results."""
        self.check_files()  # a mapped page that was cut off would end the process
        spans = [(r.sequence, r.start, r.start + r.count, batch.text_length(r)) for r in batch.runs]
        for sequence, start, stop, text_length in spans:
            if not self.is_causal and stop < text_length:
                raise Error("this model's tokens see the whole text", "run it in one step")
            if not self.resumes(sequence, start, text_length):
                raise Error(f"a sequence's cache cannot go on from position {start}", "start at 0")
        for span in spans:
            self._histories.begin(*span)
        for span in spans if self.is_recurrent else ():
            self._go_back(*span)
        results = self._step(batch)
        for span in spans:
            self._histories.advance(*span)
        for sequence, _, stop, text_length in spans if self.is_recurrent else ():
            held = self._snapshots[sequence]
            goes_back = 0 < stop - text_length <= (self._goes_back_in_place(text_length) or 0)
            held.earliest = max(held.earliest, text_length) if goes_back else stop
            held.current = stop
        self.check_files()
        return results

    def read_cache(self, sequence: int, length: int) -> CacheContents:
        """A copy of what a sequence holds of its first `length` positions."""
        if not self.resumes(sequence, length, length):
            raise Error(f"a sequence's cache no longer holds a text of {length} tokens")
        earliest = min(length, self._histories.earliest(sequence))
        firsts = [op.oldest_seen(earliest) for op in self.graph.attentions]
        return [*self._read_cache(sequence, firsts, length), *self._states_at(sequence, length)]

    def write_cache(self, sequence: int, contents: CacheContents, length: int) -> None:
        """Replace a sequence with `contents`, which end at `length` and may be of any type."""
        if not contents_fit(self.graph, [(kv.shape, kv.dtype) for kv in contents], length):
            raise Error("the saved KV cache is of another model", "feed the tokens again")
        ringed = zip(contents, self.graph.attentions, strict=False)
        kept = [kv[:, max(0, kv.shape[1] - op.state_shape(length)[1]) :] for kv, op in ringed]
        self._snapshots.pop(sequence, None)
        pairs = zip(self.graph.attentions, kept, strict=True)
        self._write_cache(
            sequence, [converted(op, kv, self._dtype_of(op)) for op, kv in pairs], length
        )
        if self.is_recurrent:
            states = [np.asarray(state, np.float32) for state in contents[len(kept) :]]
            self._write_states(sequence, states, length)
            self._snapshots[sequence] = Snapshots(length)
        self._histories.restore(sequence, length, [kv.shape[1] for kv in kept])

    def release(self, sequence: int) -> None:
        """Free a sequence's cache, if it has one."""
        self._histories.forget(sequence)
        self._snapshots.pop(sequence, None)
        self._release(sequence)

    def _can_hold_blocks(self, op: Attention) -> bool:
        return True

    def _dtype_of(self, op: Attention) -> np.dtype[Any]:
        return BLOCK if op in self.in_blocks else np.dtype(self.cache_dtype)

    def _states_at(self, sequence: int, position: int) -> list[Floats]:
        if not (position and self.is_recurrent):
            return [np.zeros(op.shape, np.float32) for op in self.graph.recurrences]
        return self._snapshots[sequence].at(position) or self._read_states(sequence, position)

    def _go_back(self, sequence: int, start: int, stop: int, text_length: int) -> None:
        """A step changes the states in place, so until it is over only the snapshots hold."""
        held = self._snapshots.setdefault(sequence, Snapshots())
        was_there, held.current = held.is_current(start), 0
        held.forget_after(start)
        held.earliest = held.earliest if was_there else start
        if start and not was_there:
            self._write_states(sequence, self._states_at(sequence, start), start)
        if 0 < start <= text_length < stop and self.replays_after_wrong_guesses:
            held.keep_before_guesses(start, lambda: self._read_states(sequence, start))

    def _goes_back_in_place(self, length: int) -> int | None:
        """How far past `length` the states may run, and still go on from there or be read as of
        there. None if they never can, so that guesses need a copy."""
        return None

    @abstractmethod
    def _step(self, batch: Batch) -> list[Floats]:
        """Afterwards, each attention still holds as many positions as its `state_shape` has."""

    @abstractmethod
    def _read_cache(self, sequence: int, firsts: list[int], length: int) -> CacheContents:
        """Each attention's positions, from its own first one up to `length`."""

    @abstractmethod
    def _write_cache(self, sequence: int, contents: CacheContents, length: int) -> None:
        """Copy them in. Each has the dtype that its attention's cache has."""

    def _read_states(self, sequence: int, length: int) -> list[Floats]:
        """A copy of each recurrence's state as it is now, after `length` positions."""
        raise NotImplementedError

    def _write_states(self, sequence: int, states: list[Floats], length: int) -> None:
        """Copy them in. A delta rule's may have pending tokens, which `settled` folds in."""
        raise NotImplementedError

    @abstractmethod
    def _release(self, sequence: int) -> None: ...


def contents_fit(graph: Graph, forms: list[Form], length: int) -> bool:
    """Whether a sequence of this length can go on from contents of these forms."""
    attentions, recurrences = graph.attentions, graph.recurrences
    if len(forms) != len(attentions) + len(recurrences):
        return False
    states = zip(recurrences, forms[len(attentions) :], strict=True)
    return all(
        dtype != BLOCK and state_fits(op, shape, length) for op, (shape, dtype) in states
    ) and all(
        len(shape) == 3
        and shape[::2] == (2, _row_length(op, dtype))
        and length - op.oldest_seen(length) <= shape[1] <= length
        for op, (shape, dtype) in zip(attentions, forms, strict=False)
    )


def _row_length(op: Attention, dtype: np.dtype[Any]) -> int:
    return block_count(op) if dtype == BLOCK else op.k.width
