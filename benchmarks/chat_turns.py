"""What the second turn of a long chat reads on a recurrent model, with snapshots and without.

The model has Qwen3.5-0.8B's shape and Qwen3.5's template, which drops the last answer's reasoning.
"""

import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import models
from common import PEERS, print_header, print_row
from ggufsmith.container import read_gguf
from ggufsmith.runtime.backends import Backend
from ggufsmith.runtime.model import Model
from shapes import CONFIGS

NAME = "qwen3.5-0.8b"
CHARACTERS = 16000  # of the first question


def second_turn(weights):
    prose = (Path(__file__).parents[1] / "fixtures" / "prose.txt").read_text()
    document = (prose * (1 + CHARACTERS // len(prose)))[:CHARACTERS]
    messages = [{"role": "user", "content": f"{document}\n\nSum this up."}]
    with Model(weights) as model:
        reasoning = model.chat(messages, max_tokens=64, ignore_eos=True, seed=0).message
        messages += [
            reasoning | {"content": prose[:400]},
            {"role": "user", "content": "Now in one sentence."},
        ]
        start = time.perf_counter()
        result = model.chat(messages, max_tokens=1)
        return result, time.perf_counter() - start


def main():
    weights = read_gguf(models.gguf(NAME, "Q4_K_M", CONFIGS[NAME]))
    template = (PEERS / "source/models/templates/Qwen3.5-4B.jinja").read_text()
    weights = replace(weights, metadata=weights.metadata | {"tokenizer.chat_template": template})
    print_header("Snapshots", "Tokens in the prompt", "Tokens read", "Seconds to the first token")
    for name, setting in (
        ("with", nullcontext()),
        ("without", patch.object(Backend, "keep_snapshot")),
    ):
        with setting:
            result, seconds = second_turn(weights)
        read = result.prompt_tokens - result.cached_tokens
        print_row(name, f"{result.prompt_tokens:,}", f"{read:,}", f"{seconds:.2f}")


if __name__ == "__main__":
    main()
