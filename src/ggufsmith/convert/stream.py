"""Writes all outputs in one pass: each block of rows is read once, and encoded once for a type."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.container.writer import create_gguf
from ggufsmith.convert.options import Options
from ggufsmith.convert.plan import Output
from ggufsmith.errors import Error
from ggufsmith.files import refuse_to_overwrite
from ggufsmith.machine import thread_count
from ggufsmith.quant.codec import OutOfRange, decode, encode


def write_outputs(weights: Weights, outputs: Sequence[Output], options: Options) -> None:
    for output in outputs:
        refuse_to_overwrite(output.path, options.get("force", False))
    threads = thread_count(options.get("threads"))
    progress = options.get("progress") or (lambda stage, done, total: None)
    total = sum(tensor.nbytes for tensor in weights.tensors.values())

    def write_block(tensor: Tensor, start: int, stop: int) -> int:
        stored = tensor.read(start, stop)
        values = decode(stored, tensor.type)
        encoded = {tensor.type: stored}
        for output, writer in zip(outputs, writers, strict=True):
            type = output.choices[tensor.name].type
            try:
                if type not in encoded:
                    encoded[type] = encode(values, type)
            except OutOfRange as error:
                raise Error(f"{weights.source}: {tensor.name}: {error}") from error
            writer.write_rows(tensor.name, start, encoded[type])
        return stored.nbytes

    with ExitStack() as stack:
        writers = [stack.enter_context(create_gguf(o.path, o.layout)) for o in outputs]
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)  # before the files close
        pending: deque[Future[int]] = deque()
        done = 0
        for tensor in weights.tensors.values():
            for start, stop in tensor.row_blocks():
                pending.append(pool.submit(write_block, tensor, start, stop))
                if len(pending) > 4 * threads:
                    done += pending.popleft().result()
                    progress("Writing", done, total)
        for block in pending:
            block.result()
        progress("Writing", total, total)
