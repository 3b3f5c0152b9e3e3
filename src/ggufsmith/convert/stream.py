"""Writes all outputs in one pass: each block of rows is read once, and encoded once for a type."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ggufsmith.calibrate.imatrix import head_importance
from ggufsmith.container import (
    FLOAT_TYPES,
    Bytes,
    Feed,
    Floats,
    Tensor,
    TensorType,
    Weights,
    create_gguf,
)
from ggufsmith.convert.options import ConvertOptions
from ggufsmith.convert.output import Output
from ggufsmith.machine import thread_count
from ggufsmith.outputs import refuse_to_overwrite
from ggufsmith.progress import unwatched
from ggufsmith.quant.codec import ROWS_AT_ONCE, recode, refusing_out_of_range
from ggufsmith.quant.fingerprint import Fingerprint

# A block this small stays in cache from its read to its write.
BLOCK_WEIGHTS = 1 << 18
# Each thread holds one block; this bounds memory on a machine of any size.
MOST_THREADS = 64
# Of streamed weights, this many blocks in a row are taken to lie together in the source.
_RUN_BLOCKS = 8


class Block(NamedTuple):
    tensor: Tensor
    start: int
    stop: int

    def part_of(self, importance: Floats | None) -> Floats | None:
        """Its own matrix's share of a tensor's importance."""
        if importance is None:
            return None
        part: Floats = importance.reshape(-1, self.tensor.width)[
            self.start // _matrix_rows(self.tensor)
        ]
        return part


def write_outputs(
    weights: Weights,
    outputs: Sequence[Output],
    options: ConvertOptions,
    ready: Iterable[tuple[str, TensorType, Bytes]] = (),
) -> None:
    """`outputs` share one importance matrix. Whatever `ready` yields is written as it is."""
    fingerprint = Fingerprint(weights) if any(output.quantized for output in outputs) else None
    importance = head_importance(weights) | outputs[0].importance
    written: set[tuple[str, TensorType]] = set()

    def write_block(block: Block) -> None:
        tensor = block.tensor
        stored = tensor.read(block.start, block.stop)
        if fingerprint:
            fingerprint.note(*block)
        columns = block.part_of(importance.get(tensor.name))
        encoded: dict[TensorType, Bytes] = {}
        for output, writer in zip(outputs, writers, strict=True):
            type = output.choices[tensor.name].type
            if (tensor.name, type) in written:
                continue
            if type not in encoded:
                encoded[type] = _encode(weights, tensor, stored, type, columns)
            writer.write_rows(tensor.name, block.start, encoded[type])

    with ExitStack() as stack:
        force = options.get("force", False)
        writers = [stack.enter_context(create_gguf(o.path, o.layout, force=force)) for o in outputs]
        for name, type, stored in ready:
            written.add((name, type))
            for output, writer in zip(outputs, writers, strict=True):
                if output.choices[name].type == type:
                    writer.write_rows(name, 0, stored)
        _for_each_block(weights, write_block, options)
        if fingerprint:  # a plan's is blank
            for output, writer in zip(outputs, writers, strict=True):
                writer.revise(replace(output, keys=output.keys | fingerprint.keys()).layout)
        for path in (path for output in outputs for path in output.paths):
            refuse_to_overwrite(path, force)  # before any is named


def _encode(
    weights: Weights, tensor: Tensor, stored: Bytes, type: TensorType, importance: Floats | None
) -> Bytes:
    # Learned floats go through the encoder even where their type stays, for its check.
    learned = type in FLOAT_TYPES and tensor.name.endswith(("weight", "bias"))
    if type == tensor.type and not learned:
        return stored
    with refusing_out_of_range(weights, tensor):
        return recode(stored, tensor.type, type, importance)


def _for_each_block(
    weights: Weights, work: Callable[[Block], None], options: ConvertOptions
) -> None:
    """Threads take blocks in order. Returns, or raises, only when all of them have stopped."""
    threads = min(thread_count(options.get("threads")), MOST_THREADS)
    progress = options.get("progress") or unwatched
    total, taken = weights.nbytes, 0
    feed, lock, stopped = weights.feed, threading.Lock(), threading.Event()
    runs = _runs_as_fed(weights, feed) if feed else _whole_matrices(weights)
    blocks = (block for run in runs for block in _blocks(run))

    def take() -> Block | None:
        nonlocal taken
        with lock:
            if block := next(blocks, None):
                taken += (block.stop - block.start) * block.tensor.row_bytes
            return block

    def worker() -> None:
        while not stopped.is_set() and (block := take()):
            work(block)

    with ThreadPoolExecutor(threads) as pool, feed.flowing() if feed else nullcontext():
        try:
            running = {pool.submit(worker) for _ in range(threads)}
            while running:
                ended, running = wait(running, 0.1, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                progress("Writing", taken, total)
        finally:
            stopped.set()
        if feed:
            feed.finish(progress)


def _whole_matrices(weights: Weights) -> Iterator[Block]:
    """No block crosses from one expert's matrix to the next, which has its own importance."""
    for tensor in weights.tensors.values():
        rows = _matrix_rows(tensor)
        for first in range(0, tensor.rows, rows):
            yield Block(tensor, first, first + rows)


def _runs_as_fed(weights: Weights, feed: Feed) -> Iterator[Block]:
    """In the order in which their rows arrive. The feed is moved along as they are taken."""
    placed, place = [], 0
    for matrix in _whole_matrices(weights):
        for run in _blocks(matrix, _RUN_BLOCKS):
            found = feed.place_of(partial(run.tensor.read, run.start, run.start + 1))
            placed.append((place := place if found is None else found, run))
    placed.sort(key=lambda pair: pair[0])

    def taken() -> Iterator[Block]:
        for place, run in placed:
            feed.move_to(place)
            yield run

    return taken()


def _blocks(run: Block, blocks_each: int = 1) -> Iterator[Block]:
    step = max(1, BLOCK_WEIGHTS // (run.tensor.width * ROWS_AT_ONCE)) * ROWS_AT_ONCE * blocks_each
    for start in range(run.start, run.stop, step):
        yield Block(run.tensor, start, min(start + step, run.stop))


def _matrix_rows(tensor: Tensor) -> int:
    return tensor.shape[-2] if len(tensor.shape) > 1 else 1
