"""Checkpoint to file, beside llama.cpp's converter and quantizer, and beside a plain copy.

python benchmarks/convert_speed.py [--types F16,Q8_0,Q4_K_M] [--rounds 3] [--threads 2]

All three read from the page cache and write to it: none waits for the disk. The copy is of the
checkpoint's weights, whatever the type, and is timed without the start of a process.
"""

import argparse
import compileall
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import ggufsmith
import models
from common import (
    GGUFSMITH,
    PEERS,
    THEIR_CONVERTER,
    cost,
    native_tool,
    print_header,
    print_row,
    spread,
)


def ours(checkpoint, folder, type, threads):
    step = cost(*GGUFSMITH, "convert", checkpoint, "-t", type, "-o", folder, "--threads", threads)
    return step.seconds, step.mebibytes


def theirs(checkpoint, folder, type, threads):
    """Their converter writes some types itself; the rest take a 16-bit file and a second step."""
    direct = type in ("F16", "BF16", "Q8_0")
    first, outtype = folder / "first.gguf", type.lower() if direct else "f16"
    steps = [cost(*THEIR_CONVERTER, checkpoint, "--outtype", outtype, "--outfile", first)]
    if not direct:
        steps.append(
            cost(native_tool("llama-quantize"), first, folder / "second.gguf", type, threads)
        )
    return sum(step.seconds for step in steps), max(step.mebibytes for step in steps)


def copy(checkpoint, folder):
    start = time.perf_counter()
    for path in checkpoint.glob("*.safetensors"):
        shutil.copyfile(path, folder / path.name)
    return time.perf_counter() - start


def after_a_copy(side, checkpoint, *settings):
    """A copy, deleted again, gives each side the same start: the checkpoint in the page cache, and
    free pages that were just in use. A virtual machine hands idle ones back to its host, and
    getting them again can take several times as long as the writing."""
    with tempfile.TemporaryDirectory() as folder:
        copy(checkpoint, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        return side(checkpoint, Path(folder), *settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="1b", choices=["1b", *models.TRAINED])
    parser.add_argument("--types", default="F16,Q8_0,Q4_K_M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    checkpoint = models.checkpoint(arguments.model)
    sources = [PEERS / "source" / "conversion", PEERS / "source" / "gguf-py" / "gguf"]
    for folder in (Path(ggufsmith.__file__).parent, *sources):  # as installing them would
        compileall.compile_dir(folder, quiet=1)

    print_header("Type", "ggufsmith", "llama.cpp", "Times as fast", "Copy", "Times as long")
    for type in arguments.types.upper().split(","):
        results, copies = {ours: [], theirs: []}, []
        for _ in range(arguments.rounds):
            copies.append(after_a_copy(copy, checkpoint))
            for side, measured in results.items():
                measured.append(after_a_copy(side, checkpoint, type, arguments.threads))
        cells = [
            f"{statistics.median(s for s, _ in runs):.1f} s, {max(m for _, m in runs):,.0f} MiB"
            for runs in results.values()
        ]
        ratios = [b / a for (a, _), (b, _) in zip(*results.values(), strict=True)]
        over_copy = [a / b for (a, _), b in zip(results[ours], copies, strict=True)]
        copied = f"{statistics.median(copies):.1f} s"
        print_row(type, *cells, spread(ratios), copied, spread(over_copy))


if __name__ == "__main__":
    main()
