"""How many guesses a step gets, on machines with made-up costs."""

import numpy as np
import pytest

from ggufsmith.runtime.constraints import Vocabulary
from ggufsmith.runtime.speculation.costs import StepCosts
from ggufsmith.runtime.speculation.lookup import Lookup
from ggufsmith.runtime.speculation.speculator import MOST_GUESSES
from support.tiny import IDS, tiny

TOKENS = 400
LONG = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
SAME = {"logit_bias": {7: 100}}  # which lookup always guesses


def roomy(name="llama"):
    return tiny(name, max_position_embeddings=1024)


def gain(model, **options):
    """Over plain decoding, in which a token takes a second."""
    before = model.machine.seconds
    model.generate(IDS[:1], **LONG | options)
    return TOKENS / (model.machine.seconds - before)


def test_cheap_rows_get_the_longest_drafts_and_dear_ones_none(load):
    cheap, dear = (load(roomy().gguf(), "lookup", row=row) for row in (0.02, 1.3))
    assert gain(cheap, **SAME) > 8 and max(cheap.machine.rows) == 1 + MOST_GUESSES
    assert gain(dear, **SAME) > 0.95 and dear.machine.rows[-200:].count(1) > 190


def test_lookup_checks_little_where_it_is_mostly_wrong(load):
    model = load(roomy().gguf(), "lookup", row=0.5)
    assert gain(model, temperature=100, seed=0, logit_bias=dict.fromkeys(IDS[:12], 1e4)) > 0.98
    assert model.machine.rows[-200:].count(1) > 190


def test_a_draft_model_that_is_wrong_is_hardly_asked(load):
    other = tiny("mistral", max_position_embeddings=1024)
    model = load(roomy().gguf(), other.gguf(), row=0.1, share=0.1)
    assert gain(model, frequency_penalty=1) > 0.95
    assert len(model.machine.draft_rows) < TOKENS / 4


def test_a_draft_model_is_dropped_while_it_is_dear_and_taken_up_again(load):
    model = load(roomy().gguf(), roomy().gguf(), share=1.5)
    assert gain(model, frequency_penalty=1) > 0.9
    model.machine.share = 0.05
    gains = [gain(model, frequency_penalty=1 + more) for more in range(1, 5)]
    assert gains[-1] > 3


def test_a_long_prompt_is_not_read_by_the_draft_for_a_short_answer(load):
    model = load(roomy().gguf(), roomy().gguf(), row=0.3, share=0.1)
    gain(model, frequency_penalty=1)
    prompt = np.random.default_rng(1).integers(3, 500, 700).tolist()
    for tokens, is_read in (5, False), (300, True):
        model.machine.draft_rows.clear()
        model.generate(prompt, **LONG | {"max_tokens": tokens, "frequency_penalty": 1})
        assert (sum(model.machine.draft_rows) > len(prompt)) == is_read


def test_a_forced_text_is_tokenized_once_for_a_steps_guesses(load, monkeypatch):
    calls, tokenize, counts = [], Vocabulary.__call__, []
    monkeypatch.setattr(Vocabulary, "__call__", lambda *a: calls.append(a) or tokenize(*a))
    for draft in "none", "lookup":
        model = load(tiny("qwen2").gguf(), draft)
        calls.clear()
        model.generate("One", choice=["the quick brown fox " * 50], max_tokens=100, seed=0)
        counts.append(len(calls))
    assert model.guesses.accepted > 60
    assert counts[0] < counts[1] <= counts[0] + len(model.machine.rows)


def test_the_costs_of_rows_are_learned_through_drift_and_stalls():
    rng, costs, level = np.random.default_rng(0), StepCosts(1e9), 0.0
    truth = np.array([35, 36, 40, 46, 63, 69, 78, 85]) / 35
    for step, rows in enumerate(rng.choice(8, 600, p=[0.5, 0.15, 0.1, 0.05] + [0.05] * 4)):
        level += rng.normal(0, 0.02) + 0.7 * (step == 300)
        stall = 5 if rng.random() < 0.03 else 1
        costs.observe(1 + rows, truth[rows] * stall * np.exp(level + rng.normal(0, 0.03)))
    seconds = np.array([costs.seconds(rows) for rows in range(1, 9)])
    np.testing.assert_allclose(seconds / seconds[0], truth, rtol=0.06)


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ([1, 2, 3], None),
        ([1, 2, 3, 9, 2, 4, 1, 2], 3),  # the longest match
        ([2, 3, 2, 4, 9, 2], 4),  # and of those the last
        ([0xD800, 200_000, 0xD800], 200_000),
        ([5, 5], 5),
    ],
)
def test_lookup(text, guess):
    lookup = Lookup()
    lookup.follow(text[:1])
    lookup.follow(text[:-1])
    assert (lookup.guess(text[-1:]) or [None])[0] == guess
