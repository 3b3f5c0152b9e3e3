"""Times the tokenizer: converting a 262,144-token vocabulary, starting up, and encoding a text.
Then races it against the tokenizers library on that vocabulary, load time included.

Usage: python benchmarks/tokenizer.py TEXT_FILE
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from common import PEERS, native_tool, print_header, print_row, run, seconds
from ggufsmith.checkpoint.hub import locate
from ggufsmith.checkpoint.tokenizer.check import check_token_ids
from ggufsmith.checkpoint.tokenizer.vocabulary import read_vocabulary
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Weights
from ggufsmith.container.writer import write_gguf
from ggufsmith.text import keys
from ggufsmith.text.tokenizer import Tokenizer


def save_large_tokenizer(folder):
    """A Gemma tokenizer.json with the pieces and merges of one of llama.cpp's test files."""
    metadata = read_gguf(PEERS / "source" / "models" / "ggml-vocab-gemma-4.gguf").metadata
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    content = {
        "added_tokens": [
            {"id": id, "content": token, "special": True}
            for id, token in enumerate(tokens)
            if types[id] == 3
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(tokens)},
            "merges": [merge.split(" ") for merge in metadata["tokenizer.ggml.merges"]],
        },
    }
    with (Path(folder) / "tokenizer.json").open("w", encoding="utf-8") as file:
        json.dump(content, file, ensure_ascii=False, indent=2)
    config = {"model_type": "gemma2", "vocab_size": len(tokens)}
    (Path(folder) / "config.json").write_text(json.dumps(config))


def convert(folder, output):
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    start = time.perf_counter()
    metadata = read_vocabulary(folder, config, config["vocab_size"])
    check_token_ids(folder, config, metadata)
    elapsed = time.perf_counter() - start
    print(f"{elapsed:.2f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    write_gguf(Path(output), Weights("", {"general.architecture": "llama", **metadata}, {}))


def start_up(model):
    start = time.perf_counter()
    Tokenizer(read_gguf(model)).encode("Hello world")
    print(f"{time.perf_counter() - start:.2f} s")


def encode(model, text):
    print(Tokenizer(read_gguf(model)).encode(Path(text).read_text(encoding="utf-8")))


def library_encoder(weights):
    """tokenizers, built from a file's keys: a GGUF file has no tokenizer.json to load."""
    import tokenizers

    tokens, ids = weights.metadata[keys.TOKENS], weights.metadata[keys.OWN_MERGES].tolist()
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    merges = [(tokens[a], tokens[b]) for a, b in zip(ids[::2], ids[1::2], strict=True)]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    library.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    # It remembers only short words, so cutting a text into them helps it as it helps us.
    word_start = tokenizers.Regex("(?<![▁>])▁+|(?<!▁)\\n+")
    library.pre_tokenizer = tokenizers.pre_tokenizers.Split(word_start, "merged_with_next")
    controls = np.flatnonzero(np.isin(weights.metadata[keys.TYPES], keys.SPECIAL_TYPES))
    library.add_special_tokens([tokens[id] for id in controls])
    return lambda text: library.encode(text).ids


def race(side, model, text, characters):
    """From opening the file to the ids of the text's start."""
    text, start = Path(text).read_text(encoding="utf-8")[: int(characters)], time.perf_counter()
    weights = read_gguf(model)
    ids = (Tokenizer(weights).encode if side == "ours" else library_encoder(weights))(text)
    elapsed, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([elapsed, peak >> 10, hash(tuple(ids))]))


def print_race(model, text):
    print_header("Characters", "Ours", "tokenizers", "Its time over ours")
    for characters in (1000, 100_000, len(Path(text).read_text(encoding="utf-8"))):
        found = {"ours": [], "library": []}
        for _ in range(5):
            for side, rounds in found.items():
                done = run(sys.executable, __file__, "race", side, model, text, characters)
                rounds.append(json.loads(done.stdout))
        ours, theirs = (sorted(rounds)[2] for rounds in found.values())
        assert ours[2] == theirs[2], "the ids differ"
        cells = (f"{elapsed:.2f} s, {peak} MiB" for elapsed, peak, _ in (ours, theirs))
        print_row(f"{characters:,}", *cells, f"{theirs[0] / ours[0]:.1f}")


def main(text):
    print_header("Vocabulary", "Convert and check", "Read and first ids", "Text", "llama-tokenize")
    step = sys.executable, __file__  # each in a new process, with nothing cached
    with tempfile.TemporaryDirectory() as scratch:
        run(*step, "save_large_tokenizer", scratch)
        model = Path(scratch) / "vocabulary.gguf"
        smollm2 = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
        for name, folder in (("SmolLM2, 49,152", smollm2), ("Gemma, 262,144", scratch)):
            peer = native_tool("llama-tokenize"), "-m", model, "-f", text, "--ids", "--no-escape"
            print_row(
                name,
                run(*step, "convert", folder, model).stdout.strip(),
                run(*step, "start_up", model).stdout.strip(),
                f"{seconds(*step, 'encode', model, text):.2f} s",
                f"{seconds(*peer):.2f} s",
            )
        print_race(model, text)


if __name__ == "__main__":
    steps = {
        step.__name__: step for step in (save_large_tokenizer, convert, start_up, encode, race)
    }
    if len(sys.argv) == 2:
        main(sys.argv[1])
    elif len(sys.argv) > 2:
        steps[sys.argv[1]](*sys.argv[2:])
    else:
        sys.exit(__doc__)
