"""DeciLM-7B's KV heads beside its uniform twin, which has the most of them, 4, in every layer.

python benchmarks/deci.py [--every 4] [--rounds 5] [--threads 2]

The weights are random Q4_0, at the real widths. `--every 4` keeps every fourth layer and a quarter
of the vocabulary, which leaves the shares of the work as they are; 1 is the whole model.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

from common import print_header, print_row, spread
from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.arch.table import VOCABULARY
from ggufsmith.container.types import Q4_0
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.quant.codec import encode
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.base import Batch, Run

CONFIG = json.loads((Path(__file__).parents[1] / "fixtures/configs/decilm-7b.json").read_text())
LOADS = [(1, 4096), (16, 512), (16, 4096)]  # sequences, and the tokens that each already holds
rng = np.random.default_rng(0)


def random_tensor(name, shape):
    if len(shape) == 1:
        return Tensor.of(name, np.ones(shape))
    rows = encode(0.02 * rng.standard_normal((64, shape[1]), np.float32), Q4_0)
    return Tensor(name, shape, Q4_0, lambda start, stop: rows[np.arange(start, stop) % len(rows)])


def open_model(kv_heads, vocabulary, threads):
    settings = {"num_hidden_layers": len(kv_heads), "num_key_value_heads_per_layer": kv_heads}
    architecture = arch.from_config(Config("DeciLM-7B", CONFIG | settings))
    tensors = {
        row.name: random_tensor(
            row.name, tuple(vocabulary if n == VOCABULARY else n for n in row.shape)
        )
        for row in architecture.written_rows().values()
    }
    graph = arch.trace(Weights("DeciLM-7B", architecture.metadata(), tensors))
    return open_backend(graph, Placement("cpu", threads))


def fill_cache(backend, sequences, depth):
    values = rng.standard_normal((2, depth, 512), np.float32).astype(np.float16)
    contents = [values[..., : op.k.width] for op in backend.graph.attentions]
    for sequence in range(sequences):
        backend.write_cache(sequence, contents, depth)


def tokens_a_second(backend, sequences, depth, steps=3):
    rows, start = np.arange(sequences, dtype=np.int32), time.perf_counter()
    for step in range(steps):
        backend.step(Batch(rows, [Run(s, depth + step, 1) for s in range(sequences)], rows))
    return sequences * steps / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    pattern = CONFIG["num_key_value_heads_per_layer"][:: options.every]
    vocabulary = CONFIG["vocab_size"] // options.every
    twins = [
        open_model(heads, vocabulary, options.threads) for heads in (pattern, [4] * len(pattern))
    ]

    print(f"KV heads: {pattern}\n")
    print_header("Sequences", "Depth", "Cache, MB", "Twin's", "Tokens/s", "Twin's", "Speed ratio")
    for sequences, depth in LOADS:
        for backend in twins:
            fill_cache(backend, sequences, depth)
            tokens_a_second(backend, sequences, depth)  # the caches grow here
        rounds = [
            [tokens_a_second(b, sequences, depth) for b in twins] for _ in range(options.rounds)
        ]
        print_row(
            sequences,
            depth,
            *(f"{b.cache_bytes(depth) * sequences / 1e6:.0f}" for b in twins),
            *(f"{statistics.median(speeds):.1f}" for speeds in zip(*rounds, strict=True)),
            spread([own / uniform for own, uniform in rounds]),
        )


if __name__ == "__main__":
    main()
