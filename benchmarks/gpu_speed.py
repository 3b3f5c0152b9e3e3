"""Tokens a second of a Q4_K_M model shaped like Llama 2 7B, beside the device's bandwidth limit.

    python benchmarks/gpu_speed.py [--device cuda] [--layers 32] [--llama-bench PATH]

The weights are random, so this needs no network. Decoding reads every matrix once for each token,
so bandwidth over those bytes is the most that any runtime gets. A llama-bench that was built for
the device runs the same file, in turns with us.
"""

import argparse
import ctypes
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from common import print_header, print_row, run, spread
from ggufsmith import arch
from ggufsmith.container.writer import write_gguf
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.base import Batch, Run
from models import ONE_B, random_llama, random_tensor

SEVEN_B = ONE_B | {"hidden_size": 4096, "intermediate_size": 11008, "num_key_value_heads": 32}
VOCABULARY = 32000
EVERY_LAYER = 1 << 30
_CUDA_MEMORY_KILOHERTZ, _CUDA_BUS_BITS = 36, 37  # enum CUdevice_attribute


def model_weights(layers):
    no_tokenizer = {"tokenizer.ggml.model": "none", "llama.vocab_size": np.uint32(VOCABULARY)}
    return random_llama(SEVEN_B | {"num_hidden_layers": layers}, VOCABULARY, no_tokenizer, "Q4_K_M")


def median_seconds(backend, batches, rounds):
    """The first round is left out: it loads kernels and builds graphs."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        results = [backend.step(batch)[0] for batch in batches]
        times.append(time.perf_counter() - start)
        if not all(np.isfinite(result).all() for result in results):
            raise SystemExit("the results are not finite")
    return statistics.median(times[1:])


def last_of(start, count):
    tokens = np.arange(start, start + count, dtype=np.int32)
    return Batch(tokens, [Run(0, start, count)], np.array([count - 1], np.int32))


def our_rates(backend, prompt, decode):
    return [
        prompt / median_seconds(backend, [last_of(0, prompt)], 3),
        decode / median_seconds(backend, [last_of(i, 1) for i in range(decode)], 3),
    ]


def their_rates(llama_bench, path, gpu_layers, prompt, decode):
    work = "-p", prompt, "-n", decode, "-r", 3, "-ngl", min(gpu_layers, 999), "-fa", 1
    tests = json.loads(run(llama_bench, "-m", path, *work, "-o", "json").stdout)
    return [statistics.median(test["samples_ts"]) for test in tests]


def weight_bytes(graph):
    return sum(op.weight.nbytes for op in graph.ops if isinstance(op, ops.Linear))


def measured_bandwidth(placement, at_least):
    """Bytes a second through F32 matrices, whose products cost next to nothing."""
    table = random_tensor("table", (1, 4096))
    graph = [ops.Embed(ops.Value(4096), table, "token")]
    matrix = random_tensor("matrix", (4096, 4096))
    for _ in range(-(-at_least // matrix.nbytes)):
        graph.append(ops.Linear(ops.Value(4096), graph[0].out, matrix, None))
    graph = Graph(tuple(graph), (graph[-1].out,))
    with open_backend(graph, placement) as backend:
        return weight_bytes(graph) / median_seconds(backend, [last_of(0, 1)], 5)


def rated_bandwidth(device):
    """What a CUDA card's memory is made for: two transfers a cycle across its bus."""
    cuda, card = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    kilohertz, bits = ctypes.c_int(), ctypes.c_int()
    cuda.cuInit(0)
    cuda.cuDeviceGet(ctypes.byref(card), int(device.name.removeprefix("CUDA")))
    cuda.cuDeviceGetAttribute(ctypes.byref(kilohertz), _CUDA_MEMORY_KILOHERTZ, card)
    cuda.cuDeviceGetAttribute(ctypes.byref(bits), _CUDA_BUS_BITS, card)
    return 2 * kilohertz.value * 1000 * bits.value / 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-bench", type=Path)
    arguments = parser.parse_args()
    on_gpu = arguments.device.lower() != "cpu"
    placement = Placement("ggml", device=arguments.device, gpu_layers=EVERY_LAYER if on_gpu else 0)

    weights, counts = model_weights(arguments.layers), (arguments.prompt, arguments.decode)
    graph, ours, theirs = arch.trace(weights).selecting_outputs(), [], []
    with open_backend(graph, placement) as backend, tempfile.TemporaryDirectory() as folder:
        device, path = backend.device, Path(folder, "model.gguf")
        if arguments.llama_bench:
            write_gguf(path, weights)
        for _ in range(arguments.rounds):
            ours.append(our_rates(backend, *counts))
            if arguments.llama_bench:
                theirs.append(their_rates(arguments.llama_bench, path, backend.gpu_layers, *counts))
    read, rate = weight_bytes(graph), np.median(ours, axis=0)[1]
    bandwidths = {"measured": measured_bandwidth(placement, read)}
    if device.family == "cuda":
        bandwidths["rated"] = rated_bandwidth(device)

    print(f"{device.name}: {device.description}, ggml {device.ggml.version}")
    print(f"{arguments.layers} layers, {read / 1e9:.2f} GB read for each token\n")
    print_header("Work", "Tokens/s", *(["llama.cpp", "Ratio"] if theirs else []))
    for i, work in enumerate([f"prompt of {counts[0]}", f"decoding {counts[1]}"]):
        rates = [f"{np.median(side, axis=0)[i]:.1f}" for side in (ours, theirs) if side]
        print_row(work, *rates, *([spread(np.divide(ours, theirs)[:, i])] if theirs else []))
    print()
    for kind, bandwidth in bandwidths.items():
        if bandwidth:  # the driver of a card that shares the host's memory may not say
            share = rate * read / bandwidth
            print(f"Decoding reaches {share:.0%} of the {kind} {bandwidth / 1e9:.0f} GB/s.")


if __name__ == "__main__":
    main()
