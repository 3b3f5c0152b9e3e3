"""KL to transformers of a back end, over that of stock llama.cpp on the same file.

python benchmarks/runner_accuracy.py TEXT [--model smollm2 gpt2] [--tokens 2048]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import ggufsmith
import models
from common import compiled_with_llama, print_header, print_row, run
from ggufsmith.container.types import GRID_TYPES
from ggufsmith.files import read_text
from mix_quality import softmax

CHUNK = 256
MIXES = [
    {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}.get(t.name, t.name)
    for t in GRID_TYPES
    if t.name != "MXFP4"
]


def their_logits(path, ids):
    program = compiled_with_llama("../tests/support/stock_logits.c")
    with tempfile.NamedTemporaryFile() as logits:
        run(program, path, logits.name, CHUNK, *ids)
        return np.fromfile(logits.name, np.float32).reshape(len(ids), -1)


def references(folder, text, tokens):
    """Chunks from all over the text, and transformers' predictions for each."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    chunks = [
        ids[at : at + CHUNK] for at in np.linspace(0, len(ids) - CHUNK, tokens // CHUNK, dtype=int)
    ]
    with torch.no_grad():
        return [(c, *softmax(model(torch.tensor([c])).logits[0].numpy())) for c in chunks]


def divergence(logits_of, wanted):
    return np.mean(
        [np.vecdot(p, logs - softmax(logits_of(ids))[1]).mean() for ids, p, logs in wanted]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", nargs="+", default=["smollm2", "gpt2"], choices=models.TRAINED)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--type", nargs="+", default=MIXES[1:])
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    print_header("Model", "Type", "Our KL", "Their KL", "Ratio")
    for name in options.model:
        wanted = references(models.checkpoint(name), read_text(options.text), options.tokens)
        for type in options.type:
            path = models.gguf(name, type)
            with ggufsmith.load(path, backend=options.backend) as model:
                ours = divergence(model.logits, wanted)
            theirs = divergence(lambda ids, path=path: their_logits(path, ids), wanted)
            print_row(name, type, f"{ours:.2e}", f"{theirs:.2e}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main()
