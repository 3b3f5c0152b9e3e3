import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufsmith.errors import Error
from ggufsmith.runtime.params import SamplingParams
from ggufsmith.runtime.sampling import Sampler
from ggufsmith.runtime.stops import StopFinder, Stops

DRAWS = 4000


def transformers_distribution(logits, prompt, params):
    import torch
    import transformers

    scores, ids = torch.tensor(logits[None]), torch.tensor([prompt])
    for processor in (
        transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(params.temperature)),
        transformers.TopKLogitsWarper(params.top_k or len(logits)),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ):
        scores = processor(ids, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 2, "top_k": 7},
        {"temperature": 1, "top_p": 0.6},
        {"temperature": 3, "top_p": 0.02},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_transformers_distribution(options):
    logits = 3 * np.random.default_rng(0).standard_normal(1300, np.float32)
    prompt = logits.argsort()[[-1, -4, 0]].tolist()
    params, rng = SamplingParams(**options), random.Random(0)
    expected = DRAWS * transformers_distribution(logits, prompt, params)
    drawn = [Sampler(params, prompt, rng).pick(logits) for _ in range(DRAWS)]
    counts = np.bincount(drawn, minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 3).all()
    assert counts[expected > 12].all()


def test_a_flat_distribution_is_sampled_all_over():
    sampler = Sampler(SamplingParams(temperature=1, top_p=0.5), [], random.Random(0))
    assert len({sampler.pick(np.zeros(100_000, np.float32)) for _ in range(50)}) == 50


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.8}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 4}, [1, 2, 0, 0, 0]),  # it alone counts the prompt
        ({"logit_bias": {0: -np.inf, 2: 1.5}}, [2, 2, 2, 2, 2]),
    ],
)
def test_penalties_and_bias(options, expected):
    logits = np.array([3, 2, 1], np.float32)
    sampler = Sampler(SamplingParams(**options), [0], random.Random(0))
    assert [sampler.pick(logits) for _ in expected] == expected
    assert logits.tolist() == [3, 2, 1]


@pytest.mark.parametrize("logits", [[1, np.nan], [-np.inf, -np.inf], [np.inf, 0]])
def test_logits_that_give_no_distribution_are_an_error(logits):
    with pytest.raises(Error, match="finite"):
        Sampler(SamplingParams(temperature=1), [], random.Random(0)).pick(
            np.array(logits, np.float32)
        )


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5)))
def test_a_stop_string_is_found_wherever_the_pieces_break(pieces, stops):
    whole = "".join(pieces)
    prefixes = (whole[:end] for end in range(len(whole) + 1))
    stopped = next((text for text in prefixes if text.endswith(tuple(stops))), None)
    finder, released = StopFinder(Stops(stops)), ""
    for index, piece in enumerate(pieces, 1):
        released += finder.push(piece, last=index == len(pieces))
        if finder.found:
            break
    assert finder.found == (stopped is not None)
    expected = [stopped.removesuffix(stop) for stop in stops] if finder.found else [whole]
    assert released == min(expected, key=len)
