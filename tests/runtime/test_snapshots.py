"""A recurrent state cannot be cut short. It is replayed from a snapshot, with the same result."""

import numpy as np
import pytest

import ggufsmith
from ggufsmith.container import read_gguf
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.runtime.backends.snapshots import MOST_SNAPSHOTS, PERIOD
from support import peers
from support.measures import mean_kl
from support.running import MOST_KL, altered_file
from support.tiny import IDS, tiny

TEXT = np.random.default_rng(1).integers(3, 500, 1400).tolist()


def qwen():
    return tiny("qwen35", max_position_embeddings=8192)


@pytest.fixture
def model():
    with ggufsmith.load(qwen().gguf(), threads=1) as loaded:
        yield loaded


def tokens_in(steps):
    count = sum(len(batch.tokens) for batch in steps)
    steps.clear()
    return count


def greedy(model, prompt, **options):
    return model.generate(prompt, max_tokens=4, temperature=0, logprobs=0, **options)


@pytest.mark.parametrize("backend", ["numpy", "cpu", "ggml"])
def test_from_a_snapshot_the_logits_are_transformers(backend, tmp_path):
    wanted = qwen().logits(TEXT[:150] + IDS)[-1]
    with ggufsmith.load(qwen().gguf(), backend=backend) as model, model.session() as session:
        session.feed(TEXT[:141])
        session.feed(TEXT[141:200])
        session.rewind(150)
        session.save(tmp_path / "saved")
        for each in session.fork(), model.session(tmp_path / "saved"), session:
            assert mean_kl(wanted, each.feed(IDS)) <= MOST_KL


def test_a_chat_reads_only_what_is_new_though_its_template_drops_the_reasoning(steps, tmp_path):
    template = (peers.source() / "models/templates/Qwen3.5-4B.jinja").read_text()
    path = altered_file(tmp_path / "m.gguf", qwen().gguf(), {"tokenizer.chat_template": template})
    messages, earlier = [{"role": "system", "content": "Answer in few words. " * 60}], 0
    with ggufsmith.load(path, threads=1) as model:
        for turn in range(9):
            messages.append({"role": "user", "content": f"What is {turn} and {turn}? " * 4})
            steps.clear()
            result = model.chat(messages, max_tokens=40, temperature=0, ignore_eos=True)
            length = result.prompt_tokens
            assert result.cached_tokens == max(0, earlier - 16)
            assert tokens_in(steps) == length - result.cached_tokens + 39
            messages.append(result.message | {"content": "Twice."})
            earlier = length
        with ggufsmith.load(path) as fresh:
            again = fresh.chat(messages[:-1], max_tokens=40, temperature=0, ignore_eos=True)
    assert again.tokens == result.tokens


def test_after_a_long_tool_loop_a_chat_goes_on_from_its_last_question(tmp_path):
    template = (peers.source() / "models/templates/Qwen3.5-4B.jinja").read_text()
    path = altered_file(tmp_path / "m.gguf", qwen().gguf(), {"tokenizer.chat_template": template})
    messages = [{"role": "user", "content": "Look everywhere. " * 8}]
    call = {"role": "assistant", "content": "", "reasoning_content": "Not yet."}
    call["tool_calls"] = [{"function": {"name": "look", "arguments": {}}}]
    with ggufsmith.load(path, threads=1) as model:
        first = model.chat(messages, max_tokens=1).prompt_tokens
        for _ in range(25):
            messages += [call, {"role": "tool", "content": "Nothing."}]
            model.chat(messages, max_tokens=1)
        result = model.chat([*messages, {"role": "user", "content": "And?"}], max_tokens=1)
    assert result.cached_tokens == first - 16


def test_a_shared_prefix_is_read_once_more_and_then_no_more(model):
    def after(shared, question):
        prompt = TEXT[:shared] + IDS[question:]
        result = greedy(model, prompt)
        with ggufsmith.load(qwen().gguf()) as fresh:
            assert result.logprobs == greedy(fresh, prompt).logprobs
        return result.cached_tokens

    assert [after(300, question) for question in range(4)] == [0, 0, 300, 300]


def test_a_batch_reads_its_shared_prefix_once(model, steps):
    greedy(model, [TEXT[:300] + IDS[i : i + 20] for i in range(12)])
    assert tokens_in(steps) == 300 + 12 * (20 + 3)
    greedy(model, TEXT[500:700], n=5)
    assert tokens_in(steps) == 200 + 4 * 16 + 5 * 3


def test_short_prompts_still_share_their_steps(model, steps):
    greedy(model, [TEXT[at : at + 50] for at in range(0, 400, 50)])
    assert len(steps) == 2 + 3


@pytest.mark.parametrize("back", [1, 16, 17, 500, 1300])
def test_rewinding_a_session_or_its_fork_replays_less_than_a_period(model, steps, back):
    wanted = model.logits([*TEXT[:-back], 5])[-1]
    with model.session() as session:
        session.feed(TEXT)
        for each in session.fork(), session:
            each.rewind(-back)
            steps.clear()
            np.testing.assert_array_equal(each.feed([5]), wanted)
            assert tokens_in(steps) <= (17 if back <= 16 else PERIOD)


def test_snapshots_are_bounded_charged_and_freed(model):
    backend = model._engine.backend
    with model.session() as session:
        for first in range(0, len(TEXT), 20):
            session.feed(TEXT[first : first + 20])
        (held,) = backend._snapshots.values()
        points = {held.nearest(position) for position in range(len(TEXT))} - {0}
        assert len(points) == MOST_SNAPSHOTS and min(points) < 1000 and max(points) == 1380
        copies = sum(state.nbytes for at in points for state in held.at(at))
        assert backend.cache_bytes(len(TEXT)) > len(TEXT) * backend.position_bytes + 0.7 * copies
    assert not backend._snapshots


def test_a_step_that_is_interrupted_goes_on_from_a_snapshot(model, monkeypatch):
    wanted, step = model.logits(TEXT[:101])[-1], CpuBackend._step

    def interrupted(self, batch):
        step(self, batch)
        raise KeyboardInterrupt

    with model.session() as session:
        session.feed(TEXT[:100])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CpuBackend, "_step", interrupted)
            session.feed([7, 8, 9])
        np.testing.assert_array_equal(session.feed(TEXT[100:101]), wanted)


def test_a_saved_state_goes_on_in_any_back_end_without_a_replay(model, steps, tmp_path):
    with model.session() as session:
        session.feed(IDS[:43])
        session.save(tmp_path / "saved")
        wanted = session.feed(IDS[43:])
    assert read_gguf(tmp_path / "saved").metadata["session.version"] == 3
    steps.clear()
    np.testing.assert_array_equal(model.session(tmp_path / "saved").feed(IDS[43:]), wanted)
    assert tokens_in(steps) == 5
    with ggufsmith.load(qwen().gguf(), backend="numpy") as other:
        last = other.session(tmp_path / "saved").feed(IDS[43:])
    assert mean_kl(qwen().logits()[-1], last) <= MOST_KL


def test_a_shared_cache_is_held_and_saved_once(tmp_path):
    with ggufsmith.load(tiny("gemma4").gguf()) as model, model.session() as session:
        session.feed(IDS)
        session.save(tmp_path / "saved")
    shapes = [tensor.shape for tensor in read_gguf(tmp_path / "saved").tensors.values()]
    assert shapes == [(2, len(IDS), 2 * 16), (2, len(IDS), 2 * 32)]
