"""The time of `generate` over that of bare steps, on the 1B shape with 256,000 tokens."""

import argparse
import time

import models
import numpy as np
from common import print_header, print_row, spread

import ggufsmith
from ggufsmith.runtime.backends.base import Batch, Run

TOKENS = 12
# Random weights give a flat distribution, whose nucleus is most of the vocabulary.
SAMPLERS = {
    "greedy": {"temperature": 0},
    "top-p 0.9, flat": {"temperature": 1, "top_p": 0.9},
    "top-p 0.1, flat": {"temperature": 1, "top_p": 0.1},
    "top-p 0.9, peaked": {"temperature": 0.1, "top_p": 0.9},
    "top-k 40, top-p 0.9, penalty": {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="Q4_0")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    model = ggufsmith.load(models.gguf("1b-256k", args.type, models.ONE_B | {"vocab_size": 256000}))
    backend, token, row = model._engine.backend, np.array([100], np.int32), np.zeros(1, np.int32)

    def bare():
        began = time.perf_counter()
        for position in range(TOKENS):
            backend.step(Batch(token, [Run(-1, position, 1)], row))
        return time.perf_counter() - began

    def generating(options):
        began = time.perf_counter()
        model.generate(token, max_tokens=TOKENS, ignore_eos=True, **options)
        return time.perf_counter() - began

    generating({})
    print(f"Bare decoding: {TOKENS / min(bare(), bare()):.1f} tokens/s\n")
    print_header("Sampling", "Time over bare decoding")
    for name, options in SAMPLERS.items():
        print_row(name, spread([generating(options) / bare() for _ in range(args.rounds)]))


if __name__ == "__main__":
    main()
