"""Race the cpu back end against a native llama.cpp: the same file and threads, in turns.

    python benchmarks/speed.py --model 1b smollm2 --type Q4_0 Q8_0 --work prompt decode

A kind of work is `prompt` (512 tokens), `decode`, `batchN` (N sequences decoding) or `depthN`
(decoding after N tokens). llama.cpp gets the better of `-fa 0` and `-fa 1`.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import models
from common import compiled_with_llama, native_tool, print_header, print_row, spread
from ggufsmith import arch, machine
from ggufsmith.container.reader import read_gguf
from ggufsmith.graph import ops
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.cpu import CpuBackend
from roofline import Roofline
from shapes import CONFIGS

PROMPT = 512
DECODED_BYTES = 12e9  # how much of the weights one round of decoding reads, which sets its length


@dataclass(frozen=True)
class Work:
    name: str
    sequences: int = 1
    depth: int = 0
    tokens: int = 1  # of each sequence in a step
    steps: int = 1

    @classmethod
    def named(cls, name, file_bytes):
        steps = int(np.clip(DECODED_BYTES / file_bytes, 8, 128))
        kind = name.rstrip("0123456789")
        count = int(name.removeprefix(kind) or 1)
        return {
            "prompt": cls(name, tokens=PROMPT),
            "decode": cls(name, steps=steps),
            "batch": cls(name, sequences=count, steps=max(8, steps // count)),
            "depth": cls(name, depth=count, steps=steps),
        }[kind]


class Ours:
    def __init__(self, backend, work):
        self.backend, self.sequences = backend, work.sequences
        self.random = np.random.default_rng(0)

    def seconds(self, depth, tokens, steps):
        vocabulary = self.backend.graph.results[0].width
        ids = self.random.integers(0, vocabulary, (steps, self.sequences * tokens), np.int32)
        outputs = np.arange(1, self.sequences + 1, dtype=np.int32) * tokens - 1
        start = time.perf_counter()
        for step in range(steps):
            runs = [Run(each, depth + step * tokens, tokens) for each in range(self.sequences)]
            self.backend.step(Batch(ids[step], runs, outputs))
        return time.perf_counter() - start


class Theirs(contextlib.AbstractContextManager):
    def __init__(self, path, threads, flash, work):
        positions = work.depth + work.tokens * work.steps
        command = compiled_with_llama("llama_timer.c"), path, threads, flash
        self.process = subprocess.Popen(
            [*map(str, command), str(work.sequences), str(positions)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def seconds(self, depth, tokens, steps):
        print(depth, tokens, steps, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def __exit__(self, *exception):
        self.process.communicate()


def timed_round(runner, work):
    time.sleep(0.03)  # until the other side's threads have stopped spinning
    return runner.seconds(work.depth, work.tokens, work.steps)


def warm_up(runner, work):
    """Fill the cache to the work's depth, and touch the weights."""
    for depth in range(0, work.depth, PROMPT):
        runner.seconds(depth, min(PROMPT, work.depth - depth), 1)
    runner.seconds(work.depth, min(32, work.tokens), 1)
    return runner


def least_seconds(backend, work, roofline):
    """For one step: the longer of reading its bytes and doing its multiply-adds, at full speed."""
    rows, read, multiplied = work.sequences * work.tokens, 0, {True: 0, False: 0}
    for op in backend.graph.ops:
        if isinstance(op, ops.Outputs):
            rows = work.sequences
        elif isinstance(op, ops.Linear):
            read += op.weight.nbytes
            multiplied[op.weight.type.quantized] += rows * op.weight.rows * op.weight.width
        elif isinstance(op, ops.Experts):
            reached = 1 - (1 - op.chosen / op.count) ** rows  # if all are as likely
            for stack in op.matrices():
                read += reached * stack.nbytes
                multiplied[stack.type.quantized] += rows * op.chosen * stack.shape[1] * stack.width
        elif isinstance(op, ops.Attention | ops.SharedAttention):
            own = getattr(op, "owner", op)
            seen = min(work.depth + work.tokens * work.steps / 2, own.window or np.inf)
            read += work.sequences * seen * 4 * own.k.width
            multiplied[False] += rows * seen * 2 * op.q.width
        elif isinstance(op, ops.Recurrence):
            read += work.sequences * 4 * np.prod(op.shape)
            multiplied[False] += rows * op.work(0)
    computing = sum(count / roofline.multiply_adds(kind) for kind, count in multiplied.items())
    return max((read / roofline.bytes_read(), "reading"), (computing, "multiplying"))


def race(path, backend, work, flash_settings, rounds, roofline):
    with contextlib.ExitStack() as stack:
        peers = {
            flash: warm_up(stack.enter_context(Theirs(path, backend.threads, flash, work)), work)
            for flash in flash_settings
        }
        flash = flash_settings[0]
        if len(peers) > 1:
            trials = [(timed_round(peers[each], work), each) for each in [*peers] * 2]
            flash = min(trials)[1]
        runners = warm_up(Ours(backend, work), work), peers[flash]
        ours, theirs, shares = [], [], []
        for _ in range(rounds):
            least, limit = least_seconds(backend, work, roofline)
            ours.append(timed_round(runners[0], work))
            theirs.append(timed_round(runners[1], work))
            shares.append(least * work.steps / ours[-1])
    tokens = work.sequences * work.tokens * work.steps
    return {
        "ours": tokens / statistics.median(ours),
        "theirs": tokens / statistics.median(theirs),
        "flash": flash,
        "ratios": [slow / fast for slow, fast in zip(theirs, ours, strict=True)],
        "share": statistics.median(shares),
        "limit": limit,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", nargs="+", default=["1b"], choices=[*models.TRAINED, *CONFIGS])
    parser.add_argument("--type", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0", "F16"])
    parser.add_argument("--work", nargs="+", default=["prompt", "decode"])
    parser.add_argument("--threads", type=int, default=machine.thread_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--fa", type=int, choices=[0, 1], help="llama.cpp's setting, if it is known"
    )
    parser.add_argument("--log", type=Path, help="append each result to this file, as JSON")
    parser.add_argument("--avx2", action="store_true", help="keep both sides from AVX-512")
    options = parser.parse_args()
    if options.avx2:
        libraries = native_tool("libggml-cpu.so", "avx2").parent
        os.environ.update(GGUFSMITH_ISA="avx2", LD_LIBRARY_PATH=str(libraries))

    files = {
        (model, type): models.gguf(model, type, CONFIGS.get(model))
        for model in options.model
        for type in options.type
    }
    roofline = Roofline(options.threads, "haswell" if options.avx2 else "native")
    print(
        f"{options.threads} threads read {roofline.bytes_read() / 1e9:.1f} GB/s, and multiply-add "
        f"{roofline.multiply_adds(True) / 1e9:.0f} G/s in int8 or "
        f"{roofline.multiply_adds(False) / 1e9:.0f} G/s in float32.\n"
    )
    print_header("Model", "Type", "Work", "Ours", "llama.cpp", "-fa", "Ratio", "Share of the limit")
    best_flash = {}  # attention does not depend on the weights' type, so one trial serves them all
    for (model, type), path in files.items():
        with CpuBackend(
            arch.trace(read_gguf(path)).selecting_outputs(), options.threads
        ) as backend:
            for name in options.work:
                known = best_flash.get((model, name), options.fa)
                work, settings = (
                    Work.named(name, path.stat().st_size),
                    [0, 1] if known is None else [known],
                )
                result = race(path, backend, work, settings, options.rounds, roofline)
                best_flash[model, name] = result["flash"]
                rates = f"{result['ours']:.1f}", f"{result['theirs']:.1f}"
                share = f"{result['share']:.0%} ({result['limit']})"
                print_row(
                    model, type, name, *rates, result["flash"], spread(result["ratios"]), share
                )
                if options.log:
                    with options.log.open("a") as log:
                        print(
                            json.dumps({"model": model, "type": type, "work": name} | result),
                            file=log,
                        )


if __name__ == "__main__":
    main()
