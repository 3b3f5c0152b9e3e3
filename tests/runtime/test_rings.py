"""A window keeps a ring. What a cache can no longer give is replayed, with the same result."""

import numpy as np
import pytest

import ggufsmith
from ggufsmith.container import read_gguf
from ggufsmith.graph.ops import REWIND
from support.measures import mean_kl
from support.releases import since
from support.running import MOST_KL
from support.tiny import IDS, tiny

TEXT = np.random.default_rng(1).integers(3, 512, 1400).tolist()
WINDOW = 8


def gemma():
    return tiny("gemma3", max_position_embeddings=2048)


@pytest.fixture
def model():
    with ggufsmith.load(gemma().gguf(), threads=1) as loaded:
        yield loaded


def tokens_in(steps):
    count = sum(len(batch.tokens) for batch in steps)
    steps.clear()
    return count


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_far_past_the_ring_the_logits_are_transformers(backend):
    with ggufsmith.load(gemma().gguf(), backend=backend) as model:
        assert mean_kl(gemma().logits(TEXT), model.logits(TEXT)) <= MOST_KL


@pytest.mark.parametrize(("back", "computed"), [(REWIND, 1), (REWIND + 1, len(TEXT) - REWIND)])
def test_rewinding_replays_only_past_the_ring(model, steps, back, computed):
    wanted = model.logits([*TEXT[:-back], 5])[-1]
    with model.session() as session:
        session.feed(TEXT)
        session.rewind(-back)
        steps.clear()
        np.testing.assert_array_equal(session.feed([5]), wanted)
        assert tokens_in(steps) == computed


@pytest.mark.parametrize("back", [0, 300, 700])
def test_a_session_forks_and_saves_only_its_rings(model, back, tmp_path):
    length = len(TEXT) - back
    wanted = model.logits(TEXT[:length] + IDS)[-1], model.logits(TEXT[:100])[-1]
    with model.session() as session:
        session.feed(TEXT)
        session.rewind(length)
        session.save(tmp_path / "saved")
        twins = session.fork(), model.session(tmp_path / "saved")
    saved = read_gguf(tmp_path / "saved")
    *rings, whole = (tensor.shape[1] for tensor in saved.tensors.values())
    assert max(rings) < WINDOW + REWIND < whole == length
    assert saved.metadata["session.version"] == 2
    for twin in twins:
        np.testing.assert_array_equal(twin.feed(IDS), wanted[0])
        twin.rewind(99)
        np.testing.assert_array_equal(twin.feed(TEXT[99:100]), wanted[1])


def test_a_session_of_version_1_has_every_position_and_opens(model, steps, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # as it was before there were rings
        patch.setattr("ggufsmith.graph.ops.REWIND", len(TEXT))
        with ggufsmith.load(gemma().gguf(), backend="numpy") as old, old.session() as session:
            session.feed(TEXT)
            session.save(tmp_path / "saved")
    assert read_gguf(tmp_path / "saved").metadata["session.version"] == 1
    last = model.session(tmp_path / "saved").feed([5])
    assert tokens_in(steps) == 1
    assert mean_kl(gemma().logits([*TEXT, 5])[-1], last) <= MOST_KL


def test_a_prompt_reuses_a_prefix_only_while_the_ring_holds_it(model):
    def run(loaded, ids):
        result = loaded.generate(ids, max_tokens=4, temperature=0, logprobs=0)
        return result.logprobs, result.cached_tokens

    run(model, TEXT)
    for shared, reused in (1300, 1300), (200, 0):
        with ggufsmith.load(gemma().gguf()) as fresh:
            assert run(model, TEXT[:shared] + IDS) == (run(fresh, TEXT[:shared] + IDS)[0], reused)


def test_a_prompt_does_not_wait_for_a_prefix_that_a_ring_has_dropped(model):
    with model.stream(TEXT, max_tokens=600, temperature=0, ignore_eos=True) as long:
        next(long)
        model.generate(TEXT[:200] + IDS, max_tokens=1)
        assert model._engine.has_tasks


def test_the_budget_charges_a_ring_and_not_the_context():
    layer = 2 * 2 * 32 * 2  # bytes a position: keys and values of two heads, in F16
    needed = layer * (2048 + 2 * (WINDOW - 1 + REWIND) + 3)
    with ggufsmith.load(gemma().gguf(), context=2048, cache_bytes=needed) as model:
        assert model.logits(TEXT + TEXT[:648]).shape == (2048, 512)
        assert model._engine.backend.cache_bytes(2048) <= needed
    with pytest.raises(ggufsmith.Error, match="over the budget"):
        ggufsmith.load(gemma().gguf(), context=2048, cache_bytes=needed - 10 * layer)


def test_a_text_that_outgrows_longropes_original_context_is_replayed_once(steps):
    phi = tiny("phi3")  # whose original context is 32
    with ggufsmith.load(phi.gguf()) as model, model.session() as session:
        session.feed(IDS[:29])
        for length, computed in (30, 1), (32, 2), (33, 33), (34, 1), (20, 20):
            steps.clear()
            session.rewind(min(length - 1, len(session.tokens)))
            logits = session.feed(IDS[len(session.tokens) : length])
            assert mean_kl(phi.logits(IDS[:length])[-1], logits) <= MOST_KL
            assert tokens_in(steps) == computed


@since("transformers", "5.27", "generates otherwise past the end of the short rope")
def test_long_and_short_texts_share_steps_and_generate_as_transformers_does():
    import torch

    phi, prompts = tiny("phi3"), [IDS[:10], IDS[:28], IDS[:40]]
    with ggufsmith.load(phi.gguf()) as model:
        results = model.generate(prompts, max_tokens=10, temperature=0, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        theirs = phi.model.generate(torch.tensor([prompt]), max_new_tokens=10, eos_token_id=None)
        assert result.tokens == theirs[0, len(prompt) :].tolist()


def test_a_dropped_prompt_is_computed_once_for_all_its_completions(model, steps):
    model.generate(TEXT[:400], max_tokens=600, ignore_eos=True)
    steps.clear()
    model.generate(TEXT[:400], n=8, max_tokens=1)
    assert tokens_in(steps) == 400 + 7


def test_an_absurd_context_is_refused():
    with pytest.raises(ggufsmith.Error, match="context"):
        ggufsmith.load(gemma().gguf(), context=10**19)
