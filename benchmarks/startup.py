"""Seconds to `--help`, to the first token, and from Ctrl-C in a long prompt to the command's end.

Run it from a regular install: an editable one checks its build at every start.
"""

import argparse
import random
import signal
import subprocess
import sys
import time

import models
from common import GGUFSMITH, cost, print_header, print_row, seconds, spread


def start(*arguments):
    command = list(map(str, [*GGUFSMITH, *arguments]))
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def first_token(model):
    began = time.perf_counter()
    with start("run", model, "The capital of France is", "-n", 4) as command:
        first = command.stdout.read(1)
        waited = time.perf_counter() - began
        command.stdout.read()
    if command.returncode or not first:
        sys.exit(f"`run {model}` failed")
    return waited


def interruption(model):
    with start("run", model, "word " * 8000) as command:
        time.sleep(2 + random.random())
        if command.poll() is not None:
            sys.exit(f"`run {model}` ended before it could be interrupted")
        began = time.perf_counter()
        command.send_signal(signal.SIGINT)
        command.stdout.read()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    # A background job ignores Ctrl-C, and so would the commands that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    small, large = models.gguf("smollm2", "Q8_0"), models.gguf("1b", "Q4_K_M")
    measures = {
        "`--help`": lambda: seconds(*GGUFSMITH, "--help"),
        "First token, SmolLM2 Q8_0": lambda: first_token(small),
        "First token, SmolLM2 by repo id": lambda: first_token(models.TRAINED["smollm2"]),
        "First token, 1B Q4_K_M": lambda: first_token(large),
        "Ctrl-C in an 8,000-token prompt, 1B Q4_K_M": lambda: interruption(large),
    }
    print_header("What", "Seconds")
    for name, measure in measures.items():
        measure()  # warms the page cache, and converts the repo
        print_row(name, spread([measure() for _ in range(rounds)]))
    print()
    print_header("With the cache of a long prompt", "File, MB", "Resident beyond it, MB")
    for path in large, *(models.gguf("smollm2-1.7b", t) for t in ("Q4_K_M", "IQ3_XXS", "IQ2_M")):
        resident = cost(*GGUFSMITH, "run", path, "word " * 512, "-n", 16).mebibytes * 2**20
        size = path.stat().st_size
        print_row(path.stem, round(size / 1e6), round((resident - size) / 1e6))


if __name__ == "__main__":
    main()
