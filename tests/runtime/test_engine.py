"""Scheduling: what shares a step, what is reused, and what is given up."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggufsmith
from ggufsmith import Error
from ggufsmith.runtime import engine
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.runtime.cache import longest_sharing, shared_prefix
from support.tiny import IDS, tiny

TOKEN_BYTES = 2 * 2 * 32 * 2  # layers, keys and values, their width, float16
ENDLESS = {"max_tokens": None, "ignore_eos": True}


def load(**options):
    return ggufsmith.load(tiny().gguf(), threads=1, **options)


def computed(steps):
    return sum(len(batch.tokens) for batch in steps)


def test_prompts_share_steps_without_padding_and_waiting_ones_join(steps):
    prompts = [IDS[start:][:length] for start, length in enumerate([3, 9, 5, 2, 7])]
    with load(parallel=3, context=12) as model:
        results = model.generate(prompts, **ENDLESS)
    assert [len(result.tokens) for result in results] == [9, 3, 7, 10, 5]
    assert computed(steps) == 5 * 11
    assert [len(batch.runs) for batch in steps] == [3] * 9 + [2] * 3 + [1]


def test_a_prompt_pays_only_for_what_is_not_cached(model, steps):
    model.generate(IDS[:40], max_tokens=1)
    for prompt, shared in ((IDS, 40), (IDS[:20] + IDS[:9], 20), (IDS, 47)):
        steps.clear()
        result = model.generate(prompt, max_tokens=1, logits=True)
        assert (result.cached_tokens, computed(steps)) == (shared, len(prompt) - shared)
        assert (result.logits[0] == model.logits(prompt)[-1]).all()


def test_completions_of_one_prompt_read_it_once(model, steps):
    model.generate(IDS, n=4, max_tokens=5, ignore_eos=True)
    assert computed(steps) == len(IDS) - 1 + 4 * 5


def test_a_prompt_reuses_a_session_and_leaves_it_alone(model):
    with model.session() as session:
        session.feed(IDS[:30])
        assert model.generate(IDS[:35], max_tokens=3).cached_tokens == 30
        assert (session.feed([7]) == model.logits([*IDS[:30], 7])[-1]).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_tight_budget_changes_no_token_and_is_never_passed(model, monkeypatch, seed):
    rng = random.Random(seed)
    prompts = [IDS[: rng.randrange(25)] + IDS[i : i + 1 + rng.randrange(9)] for i in range(9)]
    options = {"max_tokens": 25, "ignore_eos": True, "seed": seed}
    expected = [model.generate(prompt, **options) for prompt in prompts]
    held, step = [], CpuBackend.step

    def watched(backend, batch):
        logits = step(backend, batch)
        held.append(sum(cache.length for cache in backend._caches.values()))
        return logits

    monkeypatch.setattr(CpuBackend, "step", watched)
    with load(cache_bytes=70 * TOKEN_BYTES) as tight:
        assert tight.context == 70
        assert tight.generate(prompts, **options) == expected
    assert 60 < max(held) <= 70


def test_a_context_beyond_the_budget_is_refused():
    with pytest.raises(Error, match="over the budget"):
        load(cache_bytes=70 * TOKEN_BYTES, context=71)


def test_a_context_that_is_asked_for_may_take_all_the_free_memory(monkeypatch):
    monkeypatch.setattr("ggufsmith.runtime.model.available_memory", lambda: 100 * TOKEN_BYTES)
    with load() as usual, load(context=100) as asked:
        assert (usual.context, asked.context) == (50, 100)
    with pytest.raises(Error, match="over the budget"):
        load(context=101)


def test_sessions_keep_their_share_of_the_budget_until_they_go():
    with load(cache_bytes=70 * TOKEN_BYTES) as model:
        session = model.session()
        session.feed(IDS)
        for call in (session.fork, lambda: model.generate([5], **ENDLESS)):
            with pytest.raises(Error, match="close some"):
                call()
        del session, call
        assert len(model.generate([5], **ENDLESS).tokens) == 69


@pytest.mark.parametrize("abandon", [ggufsmith.Stream.close, lambda stream: None])
def test_an_abandoned_stream_frees_its_place(steps, abandon):
    with load(parallel=1) as model:
        stream = model.stream(IDS, **ENDLESS)
        next(stream)
        abandon(stream)
        del stream
        steps.clear()
        model.generate([5], max_tokens=2, ignore_eos=True)
    assert len(steps) == 2


def test_two_streams_can_be_read_in_turns(model):
    prompts, options = (IDS[:5], IDS[5:]), {"max_tokens": 20, "ignore_eos": True}
    streams = [model.stream(prompt, **options) for prompt in prompts]
    pairs = list(zip(*streams, strict=False))
    for prompt, pieces in zip(prompts, zip(*pairs, strict=True), strict=True):
        assert model.generate(prompt, **options).text.startswith("".join(pieces))


def test_threads_share_a_model_and_its_steps(model, steps):
    def work(start):
        with model.session() as session:
            logits = session.feed(IDS[start:]).tolist()
        options = {"max_tokens": 60, "ignore_eos": True, "seed": start}
        return (
            logits,
            model.generate(IDS[start:], **options),
            "".join(model.stream([start], **options)),
        )

    alone = list(map(work, range(12)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == alone
    assert max(len(batch.runs) for batch in steps) > 1


def test_on_a_slow_machine_steps_shrink_to_under_a_second(model, steps, monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: 0.01 * computed(steps))  # 100 tokens a second
    monkeypatch.setattr(engine, "time", clock)
    model.logits(IDS[::-1] * 2)  # the first step of all is sized by the number of weights
    steps.clear()
    model.logits(IDS * 5)
    assert 32 <= max(len(batch.tokens) for batch in steps) < 100


@pytest.mark.parametrize("trouble", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_call_leaves_everything_usable(model, monkeypatch, trouble):
    expected, step = model.logits(IDS)[-1], CpuBackend.step

    def interrupted(backend, batch):
        step(backend, batch)
        raise trouble

    session = model.session()
    session.feed(IDS[:20])
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "step", interrupted)
        for call in (session.feed, model.generate, lambda ids: list(model.stream(ids))):
            with pytest.raises(trouble):
                call(IDS[:30])
    assert session.tokens == IDS[:20]
    assert (session.feed(IDS[20:]) == expected).all()
    assert not model._engine.has_tasks


def test_a_closed_model_refuses_every_call(model):
    session, stream = model.session(), model.stream(IDS, **ENDLESS)
    model.close()
    for call in (
        model.session,
        stream.__next__,
        lambda: session.feed([1]),
        lambda: model.logits([1]),
    ):
        with pytest.raises(Error, match="closed"):
            call()
    session.close()
    model.close()


def test_sequences_share_steps_again_after_one_has_filled_the_budget(steps):
    with load(cache_bytes=70 * TOKEN_BYTES) as model:
        model.generate([1, 5], **ENDLESS)
        steps.clear()
        model.generate([[1, 6], [1, 7], [1, 8]], max_tokens=4, ignore_eos=True)
    assert [len(batch.runs) for batch in steps] == [3] * 4


def test_many_sequences_of_one_call_make_way_for_another_call(model, steps):
    prompts, options = [[5 + i] for i in range(12)], {"max_tokens": 60, "ignore_eos": True}
    expected = model.generate(prompts, **options)
    with load(parallel=4) as busy:
        crowd = busy._generations(prompts, options)
        busy._engine.submit(crowd)
        busy._engine.step()
        steps.clear()
        busy.generate([7, 8], n=2, max_tokens=3, ignore_eos=True)
        assert len(steps) <= 4
        for task in crowd:
            busy._engine.advance(task)
    assert [task.result() for task in crowd] == expected


def test_sequences_that_make_way_keep_their_caches(steps):
    options = {"max_tokens": 5, "ignore_eos": True}
    with load(parallel=4) as busy:
        crowd = busy._generations([[5 + i] * 40 for i in range(4)], options | {"max_tokens": 60})
        busy._engine.submit(crowd)
        while not all(task.pieces for task in crowd):
            busy._engine.step()
        steps.clear()
        burst = [busy._generations([[20 + i]], options) for i in range(12)]
        for tasks in burst:
            busy._engine.submit(tasks)
        for task in itertools.chain(crowd, *burst):
            busy._engine.advance(task)
    assert {run.count for batch in steps for run in batch.runs} == {1}


def test_a_longer_prompt_is_not_overtaken_for_ever(monkeypatch):
    monkeypatch.setattr(CpuBackend, "most_step_tokens", 16)
    with load(parallel=4) as busy:

        def submitted(token, count):
            busy._engine.submit(tasks := busy._generations([[token] * count], {"max_tokens": 1}))
            return tasks[0]

        tokens = itertools.count(20)
        short, long = [submitted(next(tokens), 35) for _ in range(8)], submitted(5, 40)
        for _ in range(100):
            busy._engine.step()
            short = [submitted(next(tokens), 35) if task.done else task for task in short]
        assert long.done


def test_a_long_prompt_and_short_ones_take_turns(model, steps, monkeypatch):
    monkeypatch.setattr(CpuBackend, "most_step_tokens", 16)
    long = model.stream(IDS * 5, max_tokens=1)
    model._engine.step()
    for token in range(20, 35):  # each takes two steps, with never a pause between them
        steps.clear()
        model.generate([token] * 17, max_tokens=1)
        assert len(steps) <= 4
    assert long.result.finish_reason


@pytest.mark.parametrize("seed", range(6))
def test_calls_that_push_each_other_out_get_what_each_gets_alone(model, seed):
    rng, options = random.Random(seed), {"ignore_eos": True, "prompt_logprobs": 1, "seed": seed}
    calls = [
        ([IDS[rng.randrange(3) :][: rng.randint(1, 30)]], rng.randint(1, 25), rng.randint(1, 7))
        for _ in range(8)
    ]
    with load(parallel=4, cache_bytes=90 * TOKEN_BYTES) as tight:
        begun = []
        for prompts, most, n in calls:
            begun.append(tight._generations(prompts, options | {"max_tokens": most}, n))
            tight._engine.submit(begun[-1])
            for _ in range(rng.randrange(6)):
                tight._engine.step()
        while tight._engine.has_tasks:
            tight._engine.step()
            for task in itertools.chain(*begun):  # a stream sends them with its first token
                assert not task.pieces or len(task.prompt_logprobs) == len(task.prompt) - 1
        assert tight._engine.pool.room == 90
    for (prompts, most, n), tasks in zip(calls, begun, strict=True):
        alone = model.generate(prompts[0], n=n, max_tokens=most, **options)
        assert [task.result() for task in tasks] == alone


def test_completions_of_one_prompt_score_it_once(model, steps):
    options = {"max_tokens": 1, "prompt_logprobs": 2, "prompt_logits": True}
    results = model.generate(IDS, n=3, **options)
    assert computed(steps) == len(IDS) + 2
    alone = model.generate(IDS, **options)
    for result in results:
        assert result.prompt_logprobs == alone.prompt_logprobs
        assert (result.prompt_logits == alone.prompt_logits).all()


@given(st.lists(st.integers(0, 1), max_size=70), *[st.lists(st.integers(0, 1), max_size=9)] * 2)
def test_the_shared_prefix(start, first, second):
    a, b = start + first, start + second
    assert shared_prefix(a, b) == max(n for n in range(len(a) + 1) if a[:n] == b[:n])


@given(st.lists(st.lists(st.integers(0, 1), max_size=8), min_size=1), st.integers(1, 4))
def test_the_longest_sharing(lists, least):
    tokens, holders = lists[0], [SimpleNamespace(tokens=other) for other in lists[1:]]
    lengths = [shared_prefix(holder.tokens, tokens) for holder in holders]
    found, length = longest_sharing(holders, tokens, least)
    if max(lengths, default=0) < least:
        assert (found, length) == (None, 0)
    else:
        assert length == max(lengths) and found is holders[lengths.index(length)]
