"""Every way of reaching a logit gives transformers', on every architecture and back end."""

from functools import cache, partial

import numpy as np
import pytest

import ggufsmith
from support.measures import log_softmax, mean_kl
from support.running import MOST_KL
from support.tiny import IDS, NAMES, tiny


@cache
def truth(name, length=None):
    """For the first ids. With LongRoPE, those are not the first rows of a longer text's."""
    return tiny(name).logits(IDS[:length])


@pytest.fixture(scope="module", params=["cpu", "numpy", "ggml"])
def backend(request):
    return request.param


@pytest.fixture(scope="module", params=NAMES)
def case(request, backend):
    checkpoint = tiny(request.param)
    with ggufsmith.load(checkpoint.gguf(layout="native"), backend=backend, threads=1) as model:
        yield model, partial(truth, request.param)


def test_the_ids_cross_gemmas_window_several_times():
    assert 3 * tiny("gemma2").config["sliding_window"] <= len(IDS)


def test_in_one_pass(case):
    model, reference = case
    logits = model.logits(IDS)
    assert logits.dtype == np.float32
    assert mean_kl(reference(), logits) <= MOST_KL


@pytest.mark.parametrize("ends", [range(1, 49), [5, 6, 23, 25, 48]], ids=["singly", "in chunks"])
def test_fed_to_a_session(case, ends):
    model, reference = case
    with model.session() as session:
        logits = [session.feed(IDS[len(session.tokens) : end]) for end in ends]
    assert mean_kl([reference(end)[-1] for end in ends], logits) <= MOST_KL


def test_in_a_batch(case):
    model, reference = case
    prompts = [IDS[:7], IDS[::-1], IDS, IDS[:1], IDS[:30]]
    results = model.generate(prompts, max_tokens=2, prompt_logits=True)
    for index in (0, 2, 3, 4):
        assert mean_kl(reference(len(prompts[index])), results[index].prompt_logits) <= MOST_KL


def test_rewound_forked_saved_and_resumed(case, tmp_path):
    model, reference = case
    with model.session() as session:
        session.feed(IDS[:29] + IDS[:19])
        session.rewind(29)
        session.save(tmp_path / "saved")
        with session.fork() as fork, model.session(tmp_path / "saved") as resumed:
            for each in (session, fork, resumed):
                assert each.tokens == IDS[:29]
                logits = [each.feed([id]) for id in IDS[29:35]]
                assert mean_kl([reference(end)[-1] for end in range(30, 36)], logits) <= MOST_KL


def test_scored(case):
    model, reference = case
    expected = log_softmax(reference())[np.arange(len(IDS) - 1), IDS[1:]]
    long, short = model.score([IDS[:1], IDS[:40]], [IDS[1:], IDS[40:]])
    np.testing.assert_allclose(long.logprobs, expected, atol=0.02)
    assert short.logprob == pytest.approx(expected[39:].sum(), abs=0.03)


def test_a_batch_gives_each_prompt_the_greedy_tokens_that_it_gets_alone(case):
    model, _ = case
    prompts = [IDS[start : start + length] for start, length in enumerate([1, 30, 4, 17, 9])]
    options = {"max_tokens": 10, "temperature": 0}
    together = [result.tokens for result in model.generate(prompts, **options)]
    assert together == [model.generate(prompt, **options).tokens for prompt in prompts]
