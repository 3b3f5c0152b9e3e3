"""`run`, `chat` and `bench`, and the cache of converted sources."""

import io
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys

import pytest

import ggufsmith
from ggufsmith.cli.running import print_piece
from ggufsmith.convert import cached
from ggufsmith.errors import TransientError
from support import peers, scripts, trained
from support.command import attempt, refusal, succeed
from support.tiny import tiny


def test_run_prints_the_completion_alone(model):
    options = ["--temperature", 1.5, "--top-k", 30, "--top-p", 0.9, "--min-p", 0.01, "--seed", 4]
    out = succeed("run", tiny().gguf(), "Hello", "-n", 12, *options)
    result = model.generate(
        "Hello", max_tokens=12, temperature=1.5, top_k=30, top_p=0.9, min_p=0.01, seed=4
    )
    assert out == shown(result.text) + "\n"


def test_a_prompt_has_one_bos_or_with_no_bos_none(model, steps):
    ids = model.tokenizer.encode("<s>Hello", add_special=False)
    assert model.generate("<s>Hello", max_tokens=1).prompt_tokens == len(ids)
    assert model.score("<s>Hello", " you") == model.score(
        ids, model.score("<s>Hello", " you").tokens
    )
    steps.clear()
    succeed("run", tiny().gguf(), "Hello", "-n", 1, "--no-bos")
    assert steps[0].tokens.tolist() == model.tokenizer.encode("Hello")[1:]


def shown(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", out := io.StringIO())
        print_piece(text)
    return out.getvalue()


def test_a_models_text_cannot_drive_the_terminal():
    assert shown("\x1b[2J\x9b\r\x07") == r"\x1b[2J\x9b\r\x07"
    assert shown("a\tb\n\xa0👩\u200d🚀") == "a\tb\n\xa0👩\u200d🚀"


def test_run_says_when_the_context_stopped_it():
    outcome = attempt("run", tiny().gguf(), "Hello", "--context", 16, "--ignore-eos")
    assert (outcome.status, "context of 16 tokens is full" in outcome.err) == (0, True)


def test_run_refuses_in_one_line(tmp_path):
    (tmp_path / "notes.gguf").write_text("not a model")
    assert "not a GGUF" in refusal("run", tmp_path / "notes.gguf", "Hello")
    assert "cannot read" in refusal("run", tmp_path / "absent.gguf", "Hello")
    assert "no such folder" in refusal("run", tmp_path / "absent", "Hello")
    assert "do not fit the context of 256" in refusal("run", tiny().gguf(), "word " * 300)
    assert "empty" in refusal("run", tiny().gguf(), "")


def test_smollm2_completes_and_chats():
    path = trained.gguf(peers.SMOLLM2, "Q8_0")
    assert succeed("run", path, "The capital of France is", "-n", 2) == " Paris.\n"
    with ggufsmith.load(path) as model:
        result = model.chat([{"role": "user", "content": "What is the capital of Italy?"}])
    assert "Rome" in result.text and result.finish_reason == "stop"


def test_a_folder_is_converted_once_losing_nothing_and_again_when_it_changes(model, tmp_path):
    folder = tiny().copy(tmp_path / "model")
    assert (ggufsmith.load(folder).logits([1, 2, 3]) == model.logits([1, 2, 3])).all()
    first = cached.runnable_file(folder)
    made = first.stat().st_mtime_ns
    succeed("run", folder, "Hello", "-n", 1)
    assert first.stat().st_mtime_ns == made
    (folder / "config.json").write_text(json.dumps(tiny().config | {"max_position_embeddings": 99}))
    assert ggufsmith.load(folder).context == 99
    assert list(first.parent.iterdir()) == [cached.runnable_file(folder)] != [first]


def test_a_converted_repo_needs_no_network_until_another_commit_is_downloaded(
    tmp_path, monkeypatch, caplog
):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    home = tmp_path / "models--example--tiny"

    def download(commit, **changes):
        tiny().copy(home / "snapshots" / commit, **changes)
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs" / "main").write_text(commit)

    def unreachable(source):
        raise TransientError("no network")

    download("a" * 40)
    assert ggufsmith.load("example/tiny").context == 256
    download("b" * 40, max_position_embeddings=99)
    assert ggufsmith.load("example/tiny").context == 99
    monkeypatch.setattr(cached, "locate", unreachable)
    assert ggufsmith.load("example/tiny").context == 99
    assert "earlier conversion" not in caplog.text
    download("c" * 40)
    assert ggufsmith.load("example/tiny").context == 99
    assert "earlier conversion" in caplog.text
    assert attempt("run", "example/tiny", "Hi", "-n", 1).err.count("earlier conversion") == 1
    shutil.rmtree(home)
    assert ggufsmith.load("example/tiny").context == 99


def test_bench_computes_the_tokens_that_it_counts(steps):
    options = ["-p", 40, "-n", 6, "--sequences", 3, "--depth", 20, "--rounds", 2, "--json"]
    report = json.loads(succeed("bench", tiny().gguf(), *options))
    assert (report["prompt"]["tokens"], report["decode"]["tokens"]) == (40, 18)
    assert report["decode"]["tokens_per_second"] > 0
    assert [len(batch.tokens) for batch in steps].count(40) == 2
    assert [[run[1:] for run in batch.runs] for batch in steps[-6:]] == [
        [(20 + written, 1)] * 3 for written in range(6)
    ]
    assert "measure fewer" in refusal("bench", tiny().gguf(), "-p", 300)


def test_chat_remembers_and_says_when_it_forgets(model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo\n/clear\n" + "Three\n" * 8))
    outcome = attempt("chat", tiny().gguf(), "-n", 4, "--context", 120)
    messages, expected = [], ""
    for question in ("One", "Two", "Three"):
        messages = [] if question == "Three" else messages
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": model.chat(messages, max_tokens=4).text})
        expected += shown(messages[-1]["content"]) + "\n"
    assert outcome.status == 0 and outcome.out.startswith(expected)
    assert "forgets the oldest" in outcome.err


def test_run_keeps_to_a_schema_or_a_grammar_in_a_file(tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"const": {"a": "é"}}', encoding="utf-16")
    (grammar := tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbf# One\r\nroot ::= "a" "b"{2}\r\n')
    assert json.loads(succeed("run", tiny().gguf(), "A", "--json-schema", schema)) == {"a": "é"}
    assert succeed("run", tiny().gguf(), "A", "--grammar", grammar) == "abb\n"
    assert "g.gbnf" in refusal("run", tiny().gguf(), "A", "--json-schema", grammar)


def test_chat_sets_reasoning_apart_and_asks_for_each_tools_result(tmp_path, monkeypatch, steps):
    path = scripts.file_with("Qwen-Qwen3-0.6B")
    (tools := tmp_path / "tools.json").write_text('[{"function": {"name": "now"}}]')
    monkeypatch.setattr("sys.stdin", io.StringIO("The time?\n12:07\n"))
    call = '<think>Ask.</think><tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    with scripts.writing(tokenizer := ggufsmith.load_tokenizer(path), call, "About noon."):
        outcome = attempt("chat", path, "--tools", tools)
    assert outcome == (0, "now({})\nAbout noon.\n", "Ask.\n")
    assert "<tool_response>\n12:07" in tokenizer.decode(id for x in steps for id in x.tokens)


def test_chat_refuses_a_model_without_a_template():
    assert "no chat template" in refusal("chat", tiny("gptj").gguf())


def test_in_a_terminal_lines_can_be_edited_and_ctrl_c_stops_only_the_answer():
    ours, theirs = pty.openpty()
    path = trained.gguf(peers.SMOLLM2, "Q8_0")
    command = [sys.executable, "-m", "ggufsmith", "chat", path, "--threads", "1"]
    environment = os.environ | {"TERM": "xterm"}
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 600)[0], seen
            seen += os.read(ours, 1)
        return seen

    try:
        read_until(b"> ")
        os.write(ours, b"Write a very long story about a dragon.\n")
        read_until(b"dragon.")
        read_until(b"the ")
        chat.send_signal(signal.SIGINT)
        assert len(read_until(b"> ")) < 400
        os.write(ours, b"exit\x01/\n")  # Ctrl-A goes to the start of the line
        assert chat.wait(600) == 0
    finally:
        chat.kill()
        os.close(ours)


def test_a_new_template_in_its_subfolder_is_a_change(tmp_path):
    folder = tiny().copy(tmp_path / "model")
    first = cached.runnable_file(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "default.jinja").write_text("{{ messages }}")
    assert cached.runnable_file(folder) != first


def test_a_files_text_need_not_fit_the_locale():
    command = [sys.executable, "-m", "ggufsmith", "inspect", "--keys", tiny("gpt2").gguf()]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert rb"\u0120" in shown
