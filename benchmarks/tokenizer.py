"""Times the tokenizer: converting a 262,144-token vocabulary, starting up, and encoding a text.

Usage: python benchmarks/tokenizer.py TEXT_FILE
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from common import PEERS, native_tool, print_header, print_row, run, seconds
from ggufsmith.checkpoint.hub import locate
from ggufsmith.checkpoint.tokenizer.check import check_token_ids
from ggufsmith.checkpoint.tokenizer.vocabulary import read_vocabulary
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Weights
from ggufsmith.container.writer import write_gguf
from ggufsmith.text.tokenizer import Tokenizer


def save_large_tokenizer(folder):
    """A Gemma tokenizer.json with the pieces and merges of one of llama.cpp's test files."""
    keys = read_gguf(PEERS / "source" / "models" / "ggml-vocab-gemma-4.gguf").metadata
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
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
            "merges": [merge.split(" ") for merge in keys["tokenizer.ggml.merges"]],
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
    keys = read_vocabulary(folder, config, config["vocab_size"])
    check_token_ids(folder, config, keys)
    elapsed = time.perf_counter() - start
    print(f"{elapsed:.2f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    write_gguf(Path(output), Weights("", {"general.architecture": "llama", **keys}, {}))


def start_up(model):
    start = time.perf_counter()
    Tokenizer(read_gguf(model)).encode("Hello world")
    print(f"{time.perf_counter() - start:.2f} s")


def encode(model, text):
    print(Tokenizer(read_gguf(model)).encode(Path(text).read_text(encoding="utf-8")))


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


if __name__ == "__main__":
    steps = {step.__name__: step for step in (save_large_tokenizer, convert, start_up, encode)}
    if len(sys.argv) == 2:
        main(sys.argv[1])
    elif len(sys.argv) > 2:
        steps[sys.argv[1]](*sys.argv[2:])
    else:
        sys.exit(__doc__)
