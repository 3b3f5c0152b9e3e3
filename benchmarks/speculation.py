"""Decoding with a draft, over our own plain decoding of the same text.

All ways write each answer side by side, a few tokens at a time, so that the machine's drift falls
on them alike. The large model has read the prompt before the clock starts; a draft model has not.
"""

import argparse
import statistics
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path

import ggufsmith
import models
from common import print_header, print_row, spread

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation.toml").read_text())
TURN = 20  # tokens


def race(loaded, questions, tokens, options):
    """Each model's tokens a second, with these questions in one batch."""
    seconds, batches = [0.0] * len(loaded), []
    for model in loaded:
        chats = [[{"role": "user", "content": question}] for question in questions]
        prompts = list(map(model.tokenizer.encode_chat, chats))
        model.generate(prompts, max_tokens=0)
        batches.append(model._generations(prompts, options | {"max_tokens": tokens}))
        model._engine.submit(batches[-1])
    for goal in range(TURN, tokens + TURN, TURN):
        for index, (model, tasks) in enumerate(zip(loaded, batches, strict=True)):
            began = time.perf_counter()
            while any(not task.done and len(task.new_tokens) < goal for task in tasks):
                model._engine.step()
            seconds[index] += time.perf_counter() - began
    plain, *others = ([task.new_tokens for task in tasks] for tasks in batches)
    assert all(plain) and all(each == plain for each in others), "a draft changed the text"
    return [sum(map(len, plain)) / each for each in seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-1.7b", choices=models.TRAINED)
    parser.add_argument("--type", default="Q4_K_M")
    parser.add_argument("--draft", nargs="+", default=["lookup", "smollm2"])
    parser.add_argument("--draft-type", default="Q4_K_M")
    parser.add_argument("--kind", nargs="+", default=list(PROMPTS), choices=PROMPTS)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--batch", action="store_true", help="a kind's prompts share their steps")
    args = parser.parse_args()
    path, options = models.gguf(args.model, args.type), {"temperature": args.temperature, "seed": 0}
    drafts = [x if x == "lookup" else models.gguf(x, args.draft_type) for x in args.draft]
    print_header("Text", "Draft", "Tokens/s", "Ratio", "Guesses that were right")
    for kind in args.kind:
        with ExitStack() as stack:  # afresh, so that learning the machine's costs is counted
            loaded = [stack.enter_context(ggufsmith.load(path, draft=x)) for x in ["none", *drafts]]
            groups = [PROMPTS[kind]] if args.batch else [[each] for each in PROMPTS[kind]]
            races = [race(loaded, group, args.tokens, options) for group in groups]
        plain, *others = zip(*races, strict=True)
        for name, model, rates in zip(args.draft, loaded[1:], others, strict=True):
            counts = model._engine.speculator
            print_row(
                kind,
                name,
                f"{statistics.median(rates):.0f} : {statistics.median(plain):.0f}",
                spread([ours / base for ours, base in zip(rates, plain, strict=True)]),
                f"{counts.accepted} of {counts.checked}",
            )


if __name__ == "__main__":
    main()
