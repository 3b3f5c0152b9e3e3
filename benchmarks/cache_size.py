"""The KV cache of Gemma 3 4B's shapes, beside llama.cpp's.

    python benchmarks/cache_size.py SCRATCH [--context 32768]

Ours is how much the process grows when one sequence is filled. Theirs is what llama.cpp reports.
"""

import argparse
import multiprocessing
import re
import tempfile
from pathlib import Path

import numpy as np
import psutil

from common import native_tool, print_header, print_row, run
from ggufsmith import arch
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.runtime.backends import Batch, Placement, open_backend
from large_models import write_checkpoint
from models import tensor_shapes

GEMMA3_4B = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 34,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "vocab_size": 262208,
}


def private_mebibytes():
    """Without the pages of a mapped file."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def ours(path, name, context):
    graph = arch.trace(read_gguf(path)).selecting_outputs()
    with open_backend(graph, Placement(name)) as backend:
        before = private_mebibytes()
        shapes = graph.state_shapes(context - 1)
        backend.write_cache(0, [np.broadcast_to(np.float16(1), s) for s in shapes], context - 1)
        backend.step(Batch.whole([0], context - 1))
        return private_mebibytes() - before


def theirs(path, context, *options):
    work = "-npp", 1, "-ntg", 1, "-npl", 1, "-v"
    log = run(native_tool("llama-batched-bench"), "-m", path, "-c", context, *work, *options).stderr
    return sum(map(float, dict.fromkeys(re.findall(r"llama_kv_cache: size = +(\S+) MiB", log))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--context", type=int, default=32768)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        checkpoint = Path(folder) / "gemma3"
        write_checkpoint(checkpoint, GEMMA3_4B, tensor_shapes(GEMMA3_4B), "safetensors")
        (path,) = convert(checkpoint, folder, type="Q4_0")
        print_header("Runtime", "Cache, MiB")
        for name in "cpu", "ggml":
            with multiprocessing.get_context("spawn").Pool(1) as fresh:  # with nothing to reuse
                size = fresh.apply(ours, (path, name, options.context))
            print_row(f"ggufsmith, {name}", f"{size:,.0f}")
        for extra in [], ["--swa-full"]:
            print_row(
                " ".join(["llama.cpp", *extra]), f"{theirs(path, options.context, *extra):,.0f}"
            )


if __name__ == "__main__":
    main()
