"""Race the ggml back end against llama.cpp on ggml's CPU device, with the same libraries.

    python benchmarks/ggml_speed.py [--type Q4_K_M Q8_0] [--rounds 3] [--threads 2]

Our side is what `ggufsmith bench` measures, sampling included; theirs is llama-bench.
"""

import argparse
import json
import os
import statistics

import ggufsmith
import models
from common import native_tool, print_header, print_row, run, spread
from ggufsmith.evaluate.speed import measure_speed

TOKENS = {"prompt": 512, "decode": 64}


def ours(model):
    report = measure_speed(model, *TOKENS.values(), sequences=1, depth=0, rounds=1)
    return [report[work]["tokens_per_second"] for work in TOKENS]


def theirs(path, threads):
    """A short prompt comes first to warm it up, as on our side."""
    work = ("-p", f"32,{TOKENS['prompt']}", "-n", TOKENS["decode"], "-r", 1, "--no-warmup")
    done = run(native_tool("llama-bench"), "-m", path, "-t", threads, *work, "-o", "json")
    return [test["avg_ts"] for test in json.loads(done.stdout)[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="1b", help="1b, smollm2 or gpt2")
    parser.add_argument("--type", nargs="+", default=["Q4_K_M", "Q8_0"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["GGUFSMITH_GGML"] = str(native_tool("llama-bench").parent)

    print_header("Type", "Work", "ggufsmith, tokens/s", "llama.cpp, tokens/s", "Ratio")
    for type in arguments.type:
        path, threads = models.gguf(arguments.model, type), arguments.threads
        with ggufsmith.load(path, backend="ggml", device="cpu", threads=threads) as model:
            rounds = [(ours(model), theirs(path, threads)) for _ in range(arguments.rounds)]
        for i, work in enumerate(TOKENS):
            pairs = [(our[i], their[i]) for our, their in rounds]
            medians = [f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True)]
            print_row(type, work, *medians, spread([our / their for our, their in pairs]))


if __name__ == "__main__":
    main()
