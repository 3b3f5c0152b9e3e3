"""Checkpoint to file, beside llama.cpp's converter and quantizer: seconds and peak memory.

python benchmarks/convert_speed.py [--types F16,Q8_0,Q4_K_M] [--rounds 3] [--threads 2]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import models
from common import GGUFSMITH, THEIR_CONVERTER, cost, native_tool, print_header, print_row, spread


def ours(checkpoint, type, folder, threads):
    step = cost(*GGUFSMITH, "convert", checkpoint, "-t", type, "-o", folder, "--threads", threads)
    return step.seconds, step.mebibytes


def theirs(checkpoint, type, folder, threads):
    """Their converter writes some types itself; the rest take a 16-bit file and a second step."""
    direct = type in ("F16", "BF16", "Q8_0")
    first, outtype = folder / "first.gguf", type.lower() if direct else "f16"
    steps = [cost(*THEIR_CONVERTER, checkpoint, "--outtype", outtype, "--outfile", first)]
    if not direct:
        steps.append(
            cost(native_tool("llama-quantize"), first, folder / "second.gguf", type, threads)
        )
    return sum(step.seconds for step in steps), max(step.mebibytes for step in steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="1b", choices=["1b", *models.TRAINED])
    parser.add_argument("--types", default="F16,Q8_0,Q4_K_M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    checkpoint = models.checkpoint(arguments.model)
    for path in checkpoint.glob("*.safetensors"):  # both sides read from the page cache
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass

    print_header("Type", "ggufsmith", "llama.cpp", "Times as fast")
    for type in arguments.types.upper().split(","):
        results = {ours: [], theirs: []}
        for _ in range(arguments.rounds):
            for side, measured in results.items():
                with tempfile.TemporaryDirectory() as folder:
                    measured.append(side(checkpoint, type, Path(folder), arguments.threads))
        cells = [
            f"{statistics.median(s for s, _ in runs):.1f} s, {max(m for _, m in runs):,.0f} MiB"
            for runs in results.values()
        ]
        ratios = [b / a for (a, _), (b, _) in zip(*results.values(), strict=True)]
        print_row(type, *cells, spread(ratios))


if __name__ == "__main__":
    main()
