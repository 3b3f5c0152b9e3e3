"""What an adapter beside the weights costs in speed, as a share of the base's own.

    python benchmarks/adapter.py SCRATCH [--rank 16] [--rounds 5]

The base is SmolLM2-135M-Instruct at Q4_K_M, and the adapter is a random one on all its layers'
matrices.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import ggufsmith
from common import print_header, print_row, spread
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.convert import convert
from ggufsmith.evaluate.speed import measure_speed

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_adapter(folder, rank):
    rng, factors = np.random.default_rng(0), {}
    for name, tensor in open_checkpoint(BASE).tensors.items():
        if name.endswith("_proj.weight"):
            for part, shape in (("A", (rank, tensor.width)), ("B", (tensor.rows, rank))):
                key = name.replace(".weight", f".lora_{part}.weight")
                factors[key] = rng.normal(0, 0.01, shape).astype(np.float32)
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        write_adapter(Path(folder), options.rank)
        (path,) = convert(BASE, folder, type="Q4_K_M")
        print_header("Back end", "Work", "Tokens a second, base", "With the adapter", "Ratio")
        for backend in "cpu", "ggml":
            with (
                ggufsmith.load(path, backend=backend, draft="none") as plain,
                ggufsmith.load(path, backend=backend, draft="none", lora=folder) as adapted,
            ):
                rounds = [
                    [measure_speed(model, 512, 64, 1, 0, 1) for model in (plain, adapted)]
                    for _ in range(options.rounds)
                ]
            for work in "prompt", "decode":
                rates = np.array([[x[work]["tokens_per_second"] for x in pair] for pair in rounds])
                medians = (f"{statistics.median(column):,.0f}" for column in rates.T)
                print_row(backend, work, *medians, spread(rates[:, 1] / rates[:, 0]))


if __name__ == "__main__":
    main()
