"""Naming a draft: in Python, in each command, and where it must be refused."""

import io
import json
import shutil
import sys

import pytest

import ggufsmith
from ggufsmith import Error
from ggufsmith.runtime.speculation.speculator import Speculator
from support.command import refusal, succeed
from support.embedders import embedder
from support.serving import ask, serving
from support.tiny import IDS, tiny

LONG = {"max_tokens": 60, "ignore_eos": True, "temperature": 0}


def test_lookup_is_the_default_only_where_it_can_change_no_token():
    for backend in "cpu", "numpy", "ggml":
        with ggufsmith.load(tiny().gguf(), backend=backend) as model:
            assert bool(model._engine.speculator) == (backend == "cpu")


def test_another_vocabulary_is_refused_by_name():
    other = tiny("qwen2").gguf()
    line = refusal("run", tiny().gguf(), "Hello", "--draft", other)
    assert f"{other}: the draft has another vocabulary: its token 0 is " in line
    assert str(tiny().gguf()) in line


def test_a_vocabulary_may_be_padded_to_another_length(load):
    narrow, wide = tiny("qwen2"), tiny("qwen2", vocab_size=640, max_position_embeddings=16384)
    for large, small, last in (narrow, wide, 511), (wide, narrow, 639):
        guessing, plain = load(large.gguf(), small.gguf()), load(large.gguf(), "none")
        options = LONG | {"logit_bias": {last: 2}}
        assert guessing.generate([5, last], **options) == plain.generate([5, last], **options)
        assert guessing.guesses.checked


def test_a_draft_stops_at_the_last_position_that_it_has(load):
    long, short = tiny("gpt2", max_position_embeddings=256), tiny("gpt2", n_positions=56)
    guessing = load(long.gguf(), short.gguf())
    assert guessing.generate(IDS, **LONG) == load(long.gguf(), "none").generate(IDS, **LONG)
    assert guessing.machine.draft_rows


def test_what_can_be_no_draft(tmp_path):
    vectors = embedder(tmp_path / "embedder")
    for model, draft, words in (
        (tiny().gguf(), True, "cannot be True"),
        (tiny().gguf(), "", "cannot be ''"),
        *((tiny().gguf(), x, f"cannot be '{x}'; give 'lookup'") for x in ("8", "off", "None")),
        (tiny().gguf(), tmp_path / "lookup", "lookup"),
        (tiny().gguf(), vectors, "is an embedding model"),
        (vectors, "lookup", "is an embedding model"),
    ):
        with pytest.raises(Error, match=words):
            ggufsmith.load(model, draft=draft)


@pytest.mark.parametrize("command", [["run", "Hello", "--ignore-eos"], ["chat"]])
def test_the_commands_print_the_same(command, monkeypatch):
    asked, propose, texts = [], Speculator.propose, set()
    monkeypatch.setattr(Speculator, "propose", lambda *a: asked.append(a[0].draft) or propose(*a))
    for draft, kinds in ("none", set()), ("lookup", {False}), (tiny().gguf("Q4_0"), {True}):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
        asked.clear()
        texts.add(succeed(command[0], tiny().gguf(), *command[1:], "-n", 30, "--draft", draft))
        assert set(map(bool, asked)) == kinds
    assert len(texts) == 1


def test_bench_decodes_with_a_draft_only_if_asked_and_then_also_without():
    command = "bench", tiny().gguf(), "-p", 8, "-n", 20, "--rounds", 1
    assert json.loads(succeed(*command, "--json")).keys() == {"prompt", "decode"}
    report = json.loads(succeed(*command, "--draft", tiny().gguf(), "--json"))
    assert report["draft"]["tokens"] == report["decode"]["tokens"] == 20
    assert "guesses right" in succeed(*command, "--draft", "lookup")


def test_the_server_streams_every_token_of_a_step(load, bold, tmp_path, monkeypatch):
    draft = shutil.copy(tiny().gguf("Q4_0"), tmp_path / "draft.gguf")
    guessing, plain = load(tiny().gguf(), draft), load(tiny().gguf(), "none")
    wanted = plain.generate(
        IDS, max_tokens=40, ignore_eos=True, seed=3, temperature=0.2, n=2, logprobs=0
    )
    monkeypatch.setattr(ggufsmith, "load", lambda *_, **__: guessing)
    with serving() as client:
        options = {"max_tokens": 40, "seed": 3, "temperature": 0.2, "n": 2, "logprobs": 0}
        events = client.completions.create(
            model="x", prompt=IDS, stream=True, extra_body={"ignore_eos": True}, **options
        )
        choices = [choice for event in events for choice in event.choices]
        for index, result in enumerate(wanted):
            own = [choice for choice in choices if choice.index == index]
            assert "".join(choice.text for choice in own) == result.text
            logprobs = [
                x for choice in own if choice.logprobs for x in choice.logprobs.token_logprobs
            ]
            assert logprobs == pytest.approx([each.logprob for each in result.logprobs])
        assert guessing.guesses.accepted > 10
        with draft.open("ab") as file:
            file.write(b"more")
        assert ask(client, "/health")[0] == 503
