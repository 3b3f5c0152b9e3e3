"""Race the ggml back end against llama-bench on one device, with the same libraries of ggml.

    python benchmarks/gpu_speed.py [--device cuda] [--model llama2-7b:Q4_K_M ...] [--rounds 3]

The weights are random, so this needs no network. Our side is what `ggufsmith bench` measures,
sampling included, which llama-bench leaves out. llama-bench must lie beside the libraries, as in
the builds of scripts/get-peers; without it, only our side runs.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np

import ggufsmith
from common import print_header, print_row, run, spread
from ggufsmith.container.writer import write_gguf
from ggufsmith.evaluate.speed import measure_speed
from ggufsmith.machine import thread_count
from ggufsmith.runtime.backends.ggml.devices import choose_device
from models import random_model
from shapes import CONFIGS

MODELS = ["llama2-7b", "1b", "1b:F16", "qwen3-30b-a3b", "qwen3.5-0.8b", "gemma4-e2b"]
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6  # types of tokens


def tokenizer_keys(vocabulary):
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"▁{number}" for number in range(vocabulary - len(special))]
    types = [_UNKNOWN, _CONTROL, _CONTROL] + 256 * [_BYTE] + len(words) * [_NORMAL]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": special + words,
        "tokenizer.ggml.scores": np.zeros(vocabulary, np.float32),
        "tokenizer.ggml.token_type": np.array(types, np.int32),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


def ours(model, arguments):
    """Tokens a second for each prompt, and then in decoding."""
    decodes = [1] * (len(arguments.prompt) - 1) + [arguments.decode]
    reports = [
        measure_speed(model, prompt, decode, sequences=1, depth=0, rounds=arguments.repeats)
        for prompt, decode in zip(arguments.prompt, decodes, strict=True)
    ]
    figures = [*(report["prompt"] for report in reports), reports[-1]["decode"]]
    return [figure["tokens_per_second"] for figure in figures]


def theirs(llama_bench, path, device, arguments):
    work = "-p", ",".join(map(str, arguments.prompt)), "-n", arguments.decode
    where = ("-dev", device.name, "-ngl", 999, "-fa", 1) if device.is_gpu else ("-ngl", 0)
    options = "-r", arguments.repeats, "-t", arguments.threads, "-o", "json"
    tests = json.loads(run(llama_bench, "-m", path, *work, *where, *options).stdout)
    return [statistics.median(test["samples_ts"]) for test in tests]


def race(path, device, arguments):
    """[rounds, sides, kinds of work], with the sides taking turns."""
    llama_bench, rounds = device.ggml.path.with_name("llama-bench"), []
    where = {"device": device.name, "threads": arguments.threads}
    with ggufsmith.load(path, backend="ggml", **where) as model:
        for _ in range(arguments.rounds):
            rounds.append([ours(model, arguments)])
            if llama_bench.exists():
                rounds[-1].append(theirs(llama_bench, path, device, arguments))
    return np.array(rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--model", nargs="+", default=MODELS, help="SHAPE[:TYPE], of shapes.py")
    parser.add_argument("--prompt", nargs="+", type=int, default=[512, 4096])
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3, help="within each side's turn")
    parser.add_argument("--threads", type=int, default=thread_count())
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    works = [*(f"prompt of {count:,}" for count in arguments.prompt), "decoding"]

    print(f"{device.name}: {device.description}, ggml {device.ggml.version}\n")
    print_header("Model", "Work", "ggufsmith, tokens/s", "llama.cpp, tokens/s", "Ratio")
    for name in arguments.model:
        shape, _, type = name.partition(":")
        config, type = CONFIGS[shape], type or "Q4_K_M"
        vocabulary = config["vocab_size"]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            write_gguf(path, random_model(config, vocabulary, tokenizer_keys(vocabulary), type))
            rates = race(path, device, arguments)
        for work, (our, *their) in zip(works, rates.T, strict=True):
            peer = [f"{np.median(their):,.1f}", spread(our / their[0])] if their else ["", ""]
            print_row(f"{shape} {type}", work, f"{np.median(our):,.1f}", *peer)


if __name__ == "__main__":
    main()
