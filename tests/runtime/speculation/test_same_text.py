"""A draft changes how many steps a text takes, and nothing else.

The draft model is the same one in four bits, so that its guesses are both right and wrong.
"""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from ggufsmith.runtime.backends.snapshots import MOST_SNAPSHOTS
from support.measures import log_softmax
from support.scripts import file_with, writing
from support.tiny import IDS, fixture, tiny

pytestmark = pytest.mark.usefixtures("bold")

LONG = {"max_tokens": 90, "ignore_eos": True}
# So few tokens soon repeat, which gives lookup something to find.
FEW = {"logit_bias": dict.fromkeys(IDS[:4], 30)}
PROMPTS = [IDS[:20], IDS[5:12], IDS[20:] + IDS[20:30]]


def pair(load, draft, name="llama", changes=None, **options):
    """The model without a draft, and with this one."""
    made = tiny(name, **changes or {})
    draft = made.gguf("Q4_0") if draft == "model" else draft
    return (load(made.gguf(), each, **options) for each in ("none", draft))


def assert_guessed_both_ways(model):
    assert 5 < model.guesses.accepted < model.guesses.checked - 5


@pytest.mark.parametrize("draft", ["lookup", "model"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.05, "frequency_penalty": 0.1},
        {"temperature": 0.9, "seed": 1, "presence_penalty": 0.5},
        {"top_k": 3, "top_p": 0.8, "min_p": 0.1, "seed": 2, "n": 2},
    ],
    ids=["greedy", "penalties", "sampled", "cut"],
)
def test_a_batch_gets_the_same_tokens_and_logprobs_in_fewer_steps(load, draft, options):
    plain, guessing = pair(load, draft)
    options = options | LONG | FEW | {"logprobs": 2, "prompt_logprobs": 1}
    assert guessing.generate(PROMPTS, **options) == plain.generate(PROMPTS, **options)
    assert len(guessing.machine.rows) < 0.9 * len(plain.machine.rows)
    assert_guessed_both_ways(guessing)


def test_samples_have_the_models_own_distribution(load):
    plain, guessing = pair(load, "model")
    count, options = 1200, {"max_tokens": 3, "top_k": 3, "ignore_eos": True, "seed": 0}
    expected = {(): count}
    for _ in range(3):
        longer = {}
        for start, share in expected.items():
            logits = plain.logits([5, *start])[-1]
            ids = np.argsort(logits)[-3:]
            for id, chance in zip(ids.tolist(), np.exp(log_softmax(logits[ids])), strict=True):
                longer[*start, id] = share * chance
        expected = longer
    drawn = Counter(tuple(x.tokens) for x in guessing.generate([5], n=count, **options))
    assert drawn.keys() <= expected.keys()
    chi_square = sum((drawn[text] - mean) ** 2 / mean for text, mean in expected.items())
    assert chi_square < 54  # with 26 degrees of freedom, one in a thousand is above
    assert 300 < guessing.guesses.accepted < guessing.guesses.checked - 100


def test_a_draft_model_draws_with_the_completions_own_random_numbers(load):
    model = load(tiny().gguf(), tiny().gguf())
    model.generate(IDS, temperature=1, frequency_penalty=1, seed=0, **LONG)
    assert model.guesses.accepted > 0.9 * model.guesses.checked > 50


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_text_ends_amid_guesses_where_it_ends_without(load, draft):
    plain, guessing = pair(load, draft, context=80)
    options = FEW | {"temperature": 0, "ignore_eos": True, "max_tokens": None}
    whole = plain.generate(IDS[:9], **options)
    assert guessing.generate(IDS[:9], **options) == whole and len(whole.tokens) == 71
    for end in range(20, 50, 3):
        stop = whole.text[end : end + 30]
        for limit in {"max_tokens": end}, {"stop": stop}:
            stream = guessing.stream(IDS[:9], **options | limit)
            wanted = plain.generate(IDS[:9], **options | limit)
            assert ("".join(stream), stream.result) == (wanted.text, wanted)
    assert_guessed_both_ways(guessing)


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_stream_that_is_closed_ends_where_it_was_read_to(load, draft):
    plain, guessing = pair(load, draft)
    options = FEW | {"temperature": 0, "ignore_eos": True, "max_tokens": 30, "logprobs": 0}
    for count in range(1, 31, 2):
        seen = []
        for model in plain, guessing:
            with model.stream(IDS[:9], **options) as stream:
                read = list(itertools.islice(stream, count)), stream.result
            seen.append((read, list(stream), stream.result))
        assert seen[0] == seen[1]
    assert_guessed_both_ways(guessing)


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_under_a_schema_the_forced_tokens_are_guessed(load, draft):
    plain, guessing = pair(load, draft, "qwen2")
    fields = {f"{word} of it": {"type": "boolean"} for word in ("whether", "quality", "jumping")}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    results = guessing.generate("One", json_schema=schema, n=3, seed=0)
    assert results == plain.generate("One", json_schema=schema, n=3, seed=0)
    assert all(json.loads(result.text).keys() == fields.keys() for result in results)
    assert len(guessing.machine.rows) < len(plain.machine.rows) / 2


def test_a_tool_call_is_read_alike(load):
    path, place = file_with("Qwen-Qwen3-0.6B"), "the long road to the old mill by the river"
    parameters = {"type": "object", "properties": {"place": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]
    call = json.dumps({"name": "go", "arguments": {"place": place}})
    text = f"<think>\nIt is {place}.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    for model in load(path, "lookup"), load(path, path):
        with writing(model.tokenizer, text):
            result = model.chat([{"role": "user", "content": f"Take {place}."}], tools=tools)
        assert result.reasoning == f"It is {place}."
        assert [(x.name, x.arguments) for x in result.tool_calls] == [("go", {"place": place})]
        assert_guessed_both_ways(model)


def test_a_stream_shows_a_tool_call_once_it_is_read(load):
    path = file_with("Qwen-Qwen3-0.6B")
    tools = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}]
    call = '\n<tool_call>\n{"name": "go", "arguments": {}}\n</tool_call>'
    seen = []
    for model in load(path, "none"), load(path, "lookup"):
        with writing(model.tokenizer, "Off." + 3 * call):
            stream = model.chat([{"role": "user", "content": "Go."}], tools=tools, stream=True)
            seen.append([len(stream.result.tool_calls) for _ in iter(stream._next_token, None)])
    assert seen[0] == seen[1] and set(seen[0]) == {0, 1, 2, 3} and model.guesses.accepted > 10


@pytest.mark.parametrize("backend", ["cpu", "numpy", "ggml"])
@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_rings_and_recurrent_states_go_back_over_wrong_guesses(load, name, backend):
    changes = {"max_position_embeddings": 2048 if name == "gemma3" else 8192}
    plain, guessing = pair(load, "model", name, changes, backend=backend)
    prompts = [IDS[:30], np.random.default_rng(1).integers(3, 500, 620).tolist()]
    options = {"max_tokens": 50, "ignore_eos": True, "frequency_penalty": 2, "logits": True}
    for _ in range(2):  # and then on from what the caches hold
        results, wanted = (model.generate(prompts, **options) for model in (guessing, plain))
        for result, other in zip(results, wanted, strict=True):
            assert result.tokens == other.tokens
            assert result.cached_tokens >= other.cached_tokens - 16
            error = np.abs(result.logits - other.logits).max()
            assert error <= {"cpu": 0, "numpy": 1e-3, "ggml": 0.05}[backend]
        prompts = [[*x, *result.tokens, 5] for x, result in zip(prompts, results, strict=True)]
    assert_guessed_both_ways(guessing)
    assert len(guessing.machine.rows) < len(plain.machine.rows)


def test_a_quantized_cache_keeps_no_trace_of_wrong_guesses(load):
    plain, guessing = pair(load, "model", "llama", {"head_dim": 32}, cache_type="q8_0")
    options = LONG | {"logprobs": 1, "frequency_penalty": 2}
    assert guessing.generate(PROMPTS, **options) == plain.generate(PROMPTS, **options)
    assert_guessed_both_ways(guessing)


def test_a_copy_before_guesses_is_one_of_the_snapshots(load):
    _, model = pair(load, "model", "qwen35", {"max_position_embeddings": 8192}, backend="numpy")
    text, counts = IDS[:4], []
    for _ in range(9):
        text = [*text, *model.generate(text, max_tokens=20, ignore_eos=True).tokens]
        (held,) = model._engine.backend._snapshots.values()
        counts.append(sum(held.at(position) is not None for position in range(len(text))))
        assert counts[-1] <= min(MOST_SNAPSHOTS, len(text) // 16)
    assert counts[-1] == MOST_SNAPSHOTS and model.guesses.accepted


def test_no_guess_crosses_the_length_at_which_the_rotation_changes(load):
    plain, guessing = pair(load, "model", "phi3")
    limit = fixture("phi3")["config"]["original_max_position_embeddings"]
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    for length in range(limit - 8, limit + 1):
        prompt = (IDS * 2)[length:][:length]
        assert guessing.generate(prompt, **options) == plain.generate(prompt, **options)
    assert_guessed_both_ways(guessing)


def test_a_session_is_reused_and_left_alone(load):
    plain, guessing = pair(load, "model")
    with guessing.session() as session:
        session.feed(IDS[:30])
        result = guessing.generate(IDS[:35], **LONG)
        assert result == plain.generate(IDS[:35], **LONG) and result.cached_tokens == 30
        np.testing.assert_array_equal(session.feed([7]), plain.logits([*IDS[:30], 7])[-1])
    text = [*IDS[:35], *result.tokens]
    later = guessing.generate(text, max_tokens=1, logits=True)
    assert later.cached_tokens == len(text) - 1
    np.testing.assert_array_equal(later.logits[0], plain.logits(text)[-1])


@pytest.mark.parametrize("seed", range(3))
def test_both_models_caches_stay_within_one_tight_budget(load, seed):
    rng, budget = random.Random(seed), 140 * 256
    plain, guessing = pair(load, "model", cache_bytes=budget, parallel=4)
    prompts = [IDS[: rng.randrange(25)] + IDS[i : i + 1 + rng.randrange(9)] for i in range(9)]
    options, held = {"max_tokens": 30, "ignore_eos": True, "seed": seed}, []
    engine, tasks = guessing._engine, guessing._generations(prompts, options)
    engine.submit(tasks)
    while engine.has_tasks:
        engine.step()
        caches = [(x, cache) for x in engine._backends() for cache in x._caches.values()]
        held.append(sum(backend.cache_bytes(cache.length) for backend, cache in caches))
    assert [task.result() for task in tasks] == plain.generate(prompts, **options)
    assert 0.8 * budget < max(held) <= budget
    assert_guessed_both_ways(guessing)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_ctrl_c_in_either_model_leaves_the_other_texts_as_they_are(load, name):
    plain, guessing = pair(load, "model", name)
    engine, calls = guessing._engine, itertools.count()
    for backend in engine._backends():

        def step(batch, backend=backend):
            results = type(backend)._step(backend, batch)
            if next(calls) % 23 == 22:
                raise KeyboardInterrupt
            return results

        backend._step = step
    engine.submit(tasks := guessing._generations(PROMPTS, LONG))
    interruptions = 0
    while engine.has_tasks:
        try:
            engine.step()
        except KeyboardInterrupt:
            interruptions += 1
    assert [task.result() for task in tasks] == plain.generate(PROMPTS, **LONG)
    assert interruptions > 2
