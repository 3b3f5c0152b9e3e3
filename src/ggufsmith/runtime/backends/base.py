"""The contract between the runtime and a back end."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import Floats
from ggufsmith.graph import Graph
from ggufsmith.runtime.closable import Closable

Indices = NDArray[np.int32]
# Arrays of a graph's `state_shapes`, in the back end's `cache_dtype`.
CacheContents = list[NDArray[np.floating]]


@dataclass(frozen=True)
class Placement:
    """Where a graph runs. Whatever is None gets the best choice for this machine."""

    backend: str | None = None
    threads: int | None = None
    device: str | None = None
    gpu_layers: int | None = None
    context: int | None = None  # tokens of KV cache to leave room for on a GPU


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
    holds, and whatever lay from there on is forgotten, which is all that rewinding takes.
    """

    cache_dtype: type[np.floating] = np.float16
    # A prompt that holds nobody up gets steps this long. Ctrl-C must be able to end such a step.
    least_prompt_tokens = 0

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        tensors = (tensor for op in graph.ops for tensor in op.tensors().values())
        self._file_checks = {tensor.check_mapped for tensor in tensors if tensor.check_mapped}

    @property
    def cache_bytes_per_token(self) -> int:
        return self.graph.state_bytes(1, np.dtype(self.cache_dtype).itemsize)

    def check_files(self) -> None:
        """Raise if a file that the weights may be mapped from was written to."""
        for check in self._file_checks:
            check()

    def step(self, batch: Batch) -> list[Floats]:
        """Run the graph, and return a new array for each of its results."""
        self.check_files()  # a mapped page that was cut off would end the process
        results = self._step(batch)
        self.check_files()
        return results

    @abstractmethod
    def _step(self, batch: Batch) -> list[Floats]: ...

    @abstractmethod
    def read_cache(self, sequence: int, length: int) -> CacheContents:
        """A copy of the first `length` positions of a sequence."""

    @abstractmethod
    def write_cache(self, sequence: int, contents: CacheContents) -> None:
        """Replace a sequence with `contents`, which may have any float dtype."""

    @abstractmethod
    def release(self, sequence: int) -> None:
        """Free a sequence's cache, if it has one."""
