"""The memory and the time that calibration takes on random layers of a large model's shapes.

    python benchmarks/calibration_scale.py --shape 70B [--layers 1] [--device cpu cuda]

The vocabulary is tiny, so that the figures are those of the layers. This needs no network.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from common import GGUFSMITH, cost, print_header, print_row
from ggufsmith.calibrate.calibration import calibration_memory
from ggufsmith.container import read_gguf
from ggufsmith.container.writer import write_gguf
from models import ONE_B, random_model

SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    "70B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}
ROOT = Path(__file__).parent.parent


def model(shape, layers):
    stored = read_gguf(ROOT / "fixtures/stored/model.gguf").metadata
    tokenizer = {key: value for key, value in stored.items() if key.startswith("tokenizer.")}
    config = ONE_B | SHAPES[shape] | {"num_hidden_layers": layers}
    vocabulary = np.size(tokenizer["tokenizer.ggml.token_type"])
    return random_model(config, vocabulary, tokenizer, "BF16")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="70B", choices=SHAPES)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--device", nargs="+", default=["cpu"])
    options = parser.parse_args()
    weights = model(options.shape, options.layers)
    print_header("Device", "Seconds", "Peak, GB", "Estimated for the arrays, GB")
    with tempfile.TemporaryDirectory() as folder:
        source, text = Path(folder, "model.gguf"), Path(folder, "text.txt")
        write_gguf(source, weights)
        text.write_text("\n".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))))
        command = [*GGUFSMITH, "quantize", source, "-t", "Q4_K_M", "--calibrate", text, "--force"]
        command += ["--calibration-tokens", options.tokens, "-o", Path(folder, "out.gguf")]
        for device in options.device:
            taken = cost(*command, "--device", device)
            sizes = taken.mebibytes * 2**20, calibration_memory(weights, options.tokens)
            print_row(device, f"{taken.seconds:.0f}", *(f"{size / 1e9:.1f}" for size in sizes))


if __name__ == "__main__":
    main()
