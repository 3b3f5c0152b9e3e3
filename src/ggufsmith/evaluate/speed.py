"""Tokens a second, as a caller of `generate` gets them."""

import random
import statistics
import time
from typing import Any

from ggufsmith.errors import Error
from ggufsmith.quantities import checked
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.speculation.speculator import Speculator


def measure_speed(
    model: Model, prompt: int | None, decode: int | None, sequences: int, depth: int, rounds: int
) -> dict[str, dict[str, Any]]:
    """Reading `prompt` tokens; and writing `decode` in each of `sequences`, after `depth`.

    A model with a draft writes the same text without it, as "decode", and with it, as "draft".
    """
    prompt = min(512, model.context) if prompt is None else prompt
    decode = min(64, model.context // 2) if decode is None else decode
    counts = {"--prompt": prompt, "--decode": decode, "--sequences": sequences, "--rounds": rounds}
    for name, count in counts.items():
        checked(name, count, int, 1)
    if max(prompt, checked("--depth", depth, int, 0) + 1 + decode) > model.context:
        raise Error(f"the context holds only {model.context:,} tokens", "measure fewer")
    rng = random.Random(0)

    def ids(count: int) -> list[int]:
        return rng.choices(range(len(model.tokenizer)), k=count)

    def read() -> float:
        tokens = ids(prompt)
        with model.session() as session:
            began = time.perf_counter()
            session.feed(tokens)
            return prompt / (time.perf_counter() - began)

    def write(guessing: Speculator | None) -> float:
        engine.speculator = guessing
        model.generate(prompts, max_tokens=0)  # into the cache, but for the last token
        began = time.perf_counter()
        model.generate(prompts, max_tokens=decode, temperature=0, ignore_eos=True)
        return sequences * decode / (time.perf_counter() - began)

    prompts = [ids(depth + 1) for _ in range(sequences)]
    model.generate([ids(min(32, prompt, decode))], max_tokens=2)  # touches every weight
    report = {"prompt": _figures(prompt, [read() for _ in range(rounds)])}
    engine, speculator = model._engine, model._engine.speculator
    ways = {"decode": None} | ({"draft": speculator} if speculator else {})
    try:
        rates = [[write(guessing) for guessing in ways.values()] for _ in range(rounds)]
    finally:
        engine.speculator = speculator
    for way, each in zip(ways, zip(*rates, strict=True), strict=True):
        report[way] = _figures(sequences * decode, list(each))
    if speculator:
        report["draft"] |= {"guesses": speculator.checked, "accepted": speculator.accepted}
    return report


def _figures(tokens: int, rates: list[float]) -> dict[str, Any]:
    return {"tokens": tokens, "tokens_per_second": statistics.median(rates), "rounds": rates}
