"""The q8_0 KV cache beside the f16 one: tokens a second at a depth, or the KL between the two.

    python benchmarks/cache_type.py [--model smollm2-1.7b 1b] [--depth 4096] [--backend cpu]
    python benchmarks/cache_type.py --text wikitext-2-test.txt [--context 2048] [--chunks 2]

For a timing the caches are filled with random numbers, and the two types take turns. The KL is
over the second half of each chunk. Products with quantized weights round their inputs, which turns
any change of the cache into noise of its own; with `--type F16` the KL is the cache's alone.
"""

import argparse
import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

import models
from common import native_tool, print_header, print_row, run, spread
from ggufsmith import arch, machine
from ggufsmith.container import read_gguf
from ggufsmith.evaluate.perplexity import perplexity
from ggufsmith.progress import unwatched
from ggufsmith.runtime.backends import Batch, Placement, open_backend

TYPES = "f16", "q8_0"
WORK = {"decoding": (1, 8), "4 tokens a step": (4, 4), "prompt": (128, 1)}  # tokens, steps


def fill(backend, depth):
    rng, shapes = np.random.default_rng(0), backend.graph.state_shapes(depth)
    each = {
        shape: rng.standard_normal(shape, np.float32).astype(np.float16) for shape in set(shapes)
    }
    backend.write_cache(0, [each[shape] for shape in shapes], depth)


def tokens_a_second(backend, depth, tokens, steps):
    ids, last = np.arange(tokens) + 1000, np.array([tokens - 1], np.int32)
    began = time.perf_counter()
    for step in range(steps):
        backend.step(replace(Batch.whole(ids, depth + step * tokens), outputs=last))
    return tokens * steps / (time.perf_counter() - began)


def print_speeds(name, path, placement, options):
    graph = arch.trace(read_gguf(path)).selecting_outputs()
    with ExitStack() as stack:
        placements = (replace(placement, cache_type=type) for type in TYPES)
        both = [stack.enter_context(open_backend(graph, each)) for each in placements]
        for depth in options.depth:
            sizes = " and ".join(f"{backend.cache_bytes(depth) / 1e6:.0f}" for backend in both)
            for backend in both:
                fill(backend, depth)
                tokens_a_second(backend, depth, 1, 2)  # touches every weight, and grows the cache
            for work in options.work:
                rounds = [
                    [tokens_a_second(backend, depth, *WORK[work]) for backend in both]
                    for _ in range(options.rounds)
                ]
                rates = (f"{statistics.median(each):.1f}" for each in zip(*rounds, strict=True))
                ratio = spread([quantized / plain for plain, quantized in rounds])
                print_row(name, depth, sizes, work, *rates, ratio)


def our_divergence(path, placement, options):
    chunks, quantized = (options.context, options.chunks), replace(placement, cache_type="q8_0")
    found = perplexity(path, options.text, path, *chunks, quantized, unwatched).divergence
    return found.kl, found.kl_error, 100 * found.top1_agreement


def their_divergence(path, placement, options):
    command = [native_tool("llama-perplexity"), "-m", path, "-t", placement.threads, "-fa", "on"]
    command += ["-c", options.context, "--chunks", options.chunks, "-f", options.text]
    with tempfile.NamedTemporaryFile() as logits:
        command += ["--kl-divergence-base", logits.name]
        run(*command)
        done = run(*command, "--kl-divergence", "-ctk", "q8_0", "-ctv", "q8_0")
    pattern = r"Mean +KLD: +(\S+) ± +(\S+).*Same top p: +(\S+)"
    return map(float, re.search(pattern, done.stdout + done.stderr, re.DOTALL).groups())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sides = {"ggufsmith": our_divergence, "llama.cpp": their_divergence}
    parser.add_argument("--model", nargs="+", default=["smollm2-1.7b"])
    parser.add_argument("--type", default="Q4_K_M", help="of the weights")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=machine.thread_count())
    parser.add_argument("--depth", type=int, nargs="+", default=[4096])
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=WORK)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path, help="measure the KL on this text, and no speed")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("--runtime", nargs="+", default=list(sides), choices=sides)
    options = parser.parse_args()
    placement = Placement(options.backend, options.threads)
    if options.text:
        print_header("Model", "Weights", "Runtime", "KL from the f16 cache", "Same top token")
    else:
        print_header("Model", "Depth", "Caches, MB", "Work", *TYPES, "Ratio")
    for name in options.model:
        path = models.gguf(name, options.type)
        if not options.text:
            print_speeds(name, path, placement, options)
            continue
        for runtime in options.runtime:
            kl, error, same = sides[runtime](path, placement, options)
            print_row(name, options.type, runtime, f"{kl:.6f} ± {error:.6f}", f"{same:.1f}%")


if __name__ == "__main__":
    main()
