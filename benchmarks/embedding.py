"""Race `embed` against a native llama.cpp: the same file, texts and threads, in turns.

    python benchmarks/embedding.py wikitext-2-test.txt --type F16 Q8_0 --threads 2

The texts are sentences and paragraphs of WikiText-2, and both sides tokenize them. llama.cpp gets
the best of its batch sizes, with and without flash attention. The cosines are the lowest with
sentence-transformers.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import ggufsmith
from common import compiled_with_llama, print_header, print_row, spread
from ggufsmith import machine
from ggufsmith.convert import convert
from ggufsmith.errors import notices

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SETTINGS = list(itertools.product((0, 1), (1, 128, 512)))  # flash attention, and tokens in a batch


def mixed_texts(path, count):
    """Three sentences to each paragraph, as queries and passages might be."""
    paragraphs = [line.strip() for line in path.read_text().splitlines() if len(line) > 200]
    rng = random.Random(0)
    chosen = enumerate(rng.sample(paragraphs, count))
    return [rng.choice(text.split(" . ")) if i % 4 else text for i, text in chosen]


def lowest_cosine(first, second):
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return f"{((first * second).sum(1) / lengths).min():.6f}"


def race(file, texts, wanted, options):
    lines, vectors = file.with_suffix(".txt"), file.with_suffix(".f32")
    lines.write_text("".join(f"{text}\n" for text in texts[:16]))  # enough to choose settings by
    model = ggufsmith.load(file, threads=options.threads)
    program = compiled_with_llama("llama_embedder.c")
    command = map(str, [program, file, options.threads, model.context, lines, vectors])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    clock = time.process_time if options.cpu_time else time.perf_counter
    with model, subprocess.Popen(list(command), **pipes) as peer:

        def theirs(settings):
            print(*settings, file=peer.stdin, flush=True)
            return float(peer.stdout.readline().split()[options.cpu_time])

        def ours():
            start = clock()
            model.embed(texts)
            return clock() - start

        found = model.embed(texts)
        theirs(SETTINGS[0])  # which reads the weights in
        best = min(SETTINGS, key=theirs)
        lines.write_text("".join(f"{text}\n" for text in texts))
        rounds = [(ours(), theirs(best)) for _ in range(options.rounds)]
        tokens = sum(min(model.context, len(model.tokenizer.encode(text))) for text in texts)
    print_row(
        file.stem,
        *(f"{tokens / statistics.median(side):,.0f}" for side in zip(*rounds, strict=True)),
        spread([other / own for own, other in rounds]),
        lowest_cosine(wanted, found),
        lowest_cosine(wanted, np.fromfile(vectors, np.float32).reshape(found.shape)),
        f"flash attention {'on' if best[0] else 'off'}, batches of {best[1]}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--type", nargs="+", default=["F16", "Q8_0"])
    parser.add_argument("--texts", type=int, default=48)
    parser.add_argument("--threads", type=int, default=machine.thread_count(None))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()

    from sentence_transformers import SentenceTransformer

    texts = mixed_texts(options.text, options.texts)
    wanted = SentenceTransformer(options.model, device="cpu").encode(texts)
    print_header("Type", "Tokens/s", "llama.cpp", "Ratio", "Cosine", "llama.cpp", "Its settings")
    with tempfile.TemporaryDirectory() as folder:
        for type in options.type:
            with notices():
                (file,) = convert(options.model, Path(folder, f"{type}.gguf"), type=type)
            race(file, texts, wanted, options)


if __name__ == "__main__":
    main()
