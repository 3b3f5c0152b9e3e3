"""Every mix without calibration, beside llama-quantize: file size, and KL to the F32 model.

python benchmarks/mix_quality.py TEXT [--model gpt2] [--types Q4_0,Q4_K_M] [--tokens 8192]

Both sides quantize the same F32 file, and both files run on the same back end.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import ggufsmith
import models
from common import native_tool, print_header, print_row, run
from ggufsmith.convert import quantize
from ggufsmith.files import read_text
from ggufsmith.quant.mixes import MIXES

CHUNK = 256


def softmax(logits):
    """Probabilities and their logarithms."""
    logits = logits - logits.max(-1, keepdims=True)
    shares = np.exp(logits)
    total = shares.sum(-1, keepdims=True)
    shares /= total
    logits -= np.log(total)
    return shares, logits


class Reference:
    """The base model's predictions at every position of chunks spread evenly over a text."""

    def __init__(self, path, text, tokens, threads):
        self.threads = threads
        model = ggufsmith.load(path, threads=threads)
        ids = model.tokenizer.encode(text, add_special=False)
        if len(ids) < tokens:
            raise SystemExit(f"the text has only {len(ids):,} tokens")
        starts = np.linspace(0, len(ids) - CHUNK, tokens // CHUNK, dtype=int)
        self.chunks = [ids[start : start + CHUNK] for start in starts]
        self.shares, self.entropies = [], []
        for chunk in self.chunks:
            shares, logs = softmax(model.logits(chunk))
            self.shares.append(shares)
            self.entropies.append(-np.vecdot(shares, logs).mean(dtype=np.float64))

    def kl(self, path):
        """The mean of each chunk."""
        model = ggufsmith.load(path, threads=self.threads)
        cross_entropies = [
            -np.vecdot(shares, softmax(model.logits(chunk))[1]).mean(dtype=np.float64)
            for chunk, shares in zip(self.chunks, self.shares, strict=True)
        ]
        return np.subtract(cross_entropies, self.entropies)


def main():
    stock = {mix.file_type: mix for mix in reversed(MIXES) if mix.base.quantized}  # no _L twins
    plain = (mix for mix in MIXES if not (mix.needs_importance or mix.experts))
    uncalibrated = [mix.name for mix in plain if mix in stock.values()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="gpt2", choices=models.TRAINED)
    parser.add_argument("--types", default=",".join(uncalibrated))
    parser.add_argument("--head", help="a type for the tied head, on both sides")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    base, threads = models.gguf(arguments.model, "F32"), arguments.threads
    reference = Reference(base, read_text(arguments.text), arguments.tokens, threads)

    pinned = {"token_embd": arguments.head} if arguments.head else {}
    flags = ("--token-embedding-type", arguments.head) if arguments.head else ()
    print_header("Mix", "Bytes", "Less theirs", "Our KL", "Their KL", "Ratio")
    for type in arguments.types.upper().split(","):
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
            quantize(base, paths[0], type=type, tensor_types=pinned, threads=threads)
            run(native_tool("llama-quantize"), *flags, base, paths[1], type, threads)
            size, their_size = (path.stat().st_size for path in paths)
            ours, theirs = map(reference.kl, paths)
        ratio = ours.mean() / theirs.mean()
        error = np.std(ours - ratio * theirs, ddof=1) / len(ours) ** 0.5 / theirs.mean()
        kls = (f"{kl.mean():.4f}" for kl in (ours, theirs))
        print_row(type, f"{size:,}", size - their_size, *kls, f"{ratio:.2f} ± {error:.2f}")


if __name__ == "__main__":
    main()
