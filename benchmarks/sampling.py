"""The time of `generate` over that of bare steps, on the 1B shape with 256,000 tokens."""

import argparse
import time
from unittest import mock

import numpy as np

import ggufsmith
import models
from common import print_header, print_row, spread
from ggufsmith.runtime.backends.base import Batch, Run

TOKENS = 8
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
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    path = models.gguf("1b-256k", args.type, models.ONE_B | {"vocab_size": 256000})
    model = ggufsmith.load(path, draft="none")
    backend, token, row = model._engine.backend, np.array([100], np.int32), np.zeros(1, np.int32)

    def bare():
        began = time.perf_counter()
        for position in range(TOKENS):
            backend.step(Batch(token, [Run(-1, position, 1)], row))
        return time.perf_counter() - began

    def generating(options):
        """Its time, and that over the time of its own steps, which noise moves far less."""
        in_steps, step = [], backend.step

        def timed_step(batch):
            began = time.perf_counter()
            logits = step(batch)
            in_steps.append(time.perf_counter() - began)
            return logits

        with mock.patch.object(backend, "step", timed_step):
            began = time.perf_counter()
            model.generate(token, max_tokens=TOKENS, ignore_eos=True, **options)
            whole = time.perf_counter() - began
        return whole, whole / sum(in_steps)

    generating({})
    print(f"Bare decoding: {TOKENS / min(bare(), bare()):.1f} tokens/s\n")
    print_header("Sampling", "Time over bare decoding", "Time over its own steps")
    for name, options in SAMPLERS.items():
        rounds = [(bare(), *generating(options)) for _ in range(args.rounds)]
        over_bare = [whole / bare_time for bare_time, whole, _ in rounds]
        print_row(name, spread(over_bare), spread([over_own for *_, over_own in rounds]))


if __name__ == "__main__":
    main()
