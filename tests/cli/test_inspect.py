"""The screen that `inspect` prints, and the faults that it finds."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from ggufsmith.container import read_gguf
from ggufsmith.convert import convert, upgrade
from ggufsmith.text import keys
from support import trained
from support.command import attempt, refusal, succeed
from support.mock_hub import mock_hub
from support.running import altered_file
from support.tiny import FIXTURES, NAMES, tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
RELEASED_FIELDS = {
    *("file", "architecture", "stored_as", "parameters", "tensor_bytes", "bits_per_weight"),
    *("bytes_by_type", "layout", "context", "cache_bytes_per_token", "cache_bytes", "runtimes"),
    *("metadata", "tensors"),
}


def report(*arguments):
    outcome = attempt("inspect", *arguments, "--json")
    assert (outcome.status, outcome.err) == (0, "")
    return json.loads(outcome.out)


def test_a_real_model_fits_a_small_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command = sys.executable, "-m", "ggufsmith", "inspect", trained.gguf(SMOLLM2, "Q8_0")
    done = subprocess.run(
        [sys.executable, "-c", ON_A_TERMINAL, *command], input="", capture_output=True, text=True
    )
    lines = done.stdout.splitlines()
    assert 15 < len(lines) < 24 and max(map(len, lines)) <= 80
    for row in (
        "model +SmolLM2-135M-Instruct",
        "licence +apache-2.0",
        r"weights +143 MB, 8\.5\d bits each",
        "types +Q8_0 100%, F32 <1%",
        r"memory to run +3\d\d\.?\d? MB with 4,096 tokens, .* with 8,192",
        r"chat template +<\|im_start\|>system\\nYou are",
        r"stops at +<\|im_end\|>",
        "problems +none",
    ):
        assert any(re.match(row, line) for line in lines), row


@pytest.mark.parametrize("name", NAMES)
def test_our_own_files_have_no_problems_and_the_released_fields(name):
    found = report(tiny(name).gguf())
    assert found["problems"] == [] and found.keys() >= RELEASED_FIELDS


def test_the_lists_are_an_option_away():
    path = tiny().gguf()
    for option, word in ("--keys", "llama.block_count"), ("--tensors", "blk.0.attn_q.weight"):
        assert word in succeed("inspect", path, option) and word not in succeed("inspect", path)


def test_the_memory_is_what_fit_allowed_for(tmp_path):
    run = "--context", 100, "--cache-type", "q8_0"
    budget = report(tiny().gguf("Q5_0"), *run)["memory"][0]["total"]
    (path,) = convert(tiny().folder, tmp_path, fit=budget, context=100, cache_type="q8_0")
    (memory,) = report(path, *run)["memory"]
    assert budget - 5000 < memory["total"] <= budget
    assert memory["cache"] < report(path, "--context", 100)["memory"][0]["cache"]
    assert "--context cannot be 0" in refusal("inspect", path, "--context", 0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({keys.PRE: None}, "names no pre-tokenizer"),
        ({keys.PRE: "novel"}, "the pre-tokenizer 'novel' is not supported"),
        ({keys.MERGES: None}, "the key tokenizer.ggml.merges is missing"),
        ({keys.CHAT_TEMPLATE: "{% if %}"}, "its chat template failed"),
        ({keys.CHAT_TEMPLATE: "{{ '' }}"}, "its chat template leaves out the user's message"),
        (
            {keys.CHAT_TEMPLATE: "{{ messages[-1].content }}<|gone|>"},
            "the chat template ends a turn with .*gone",
        ),
    ],
)
def test_what_is_wrong_is_listed_once(changes, words, tmp_path):
    path = altered_file(tmp_path / "a.gguf", tiny("gpt2").gguf(), changes)
    (problem,) = report(path)["problems"]
    assert re.match(words, problem) and problem in succeed("inspect", path)


def test_a_turn_that_stops_nothing_is_found_and_the_advice_mends_it(tmp_path):
    source = tiny("qwen3").gguf()
    metadata = read_gguf(source).metadata
    tokens, end = list(metadata[keys.TOKENS]), metadata[keys.TOKENS].index("<|im_end|>")
    tokens[end] = "<|over|>"
    changes = {keys.TOKENS: tokens, keys.CHAT_TEMPLATE: "{{ messages[-1].content }}<|over|>"}
    changes |= {"tokenizer.ggml.eos_token_id": 0, keys.EOT_ID: None}
    changes |= {keys.OWN_STOP_IDS: np.zeros(1, np.uint32)}
    path = altered_file(tmp_path / "a.gguf", source, changes)
    (problem,) = report(path)["problems"]
    key, value = re.search(r"<\|over\|>, which stops no answer.*--set (.*)=(\d+)", problem).groups()
    (mended,) = upgrade(path, tmp_path / "b.gguf", keys={key: value})
    assert report(mended)["problems"] == []


def test_an_adapter_is_called_one(tmp_path):
    from support.adapters import trained

    trained(tiny(), tmp_path)
    (path,) = convert(tiny().folder, tmp_path / "a.gguf", lora=tmp_path, adapter_only=True)
    shown = succeed("inspect", path)
    assert shown.startswith("LoRA adapter") and "this file with --lora" in shown
    assert report(path)["problems"] == []
    assert "is an adapter" in refusal("inspect", path, "--modelfile")
    odd = altered_file(tmp_path / "b.gguf", path, {"adapter.type": "control"})
    assert "which is not implemented" in succeed("inspect", odd)


def test_what_is_no_model_is_not_called_a_broken_one(tmp_path):
    projector = altered_file(tmp_path / "a.gguf", tiny().gguf(), {"general.architecture": "clip"})
    for path, kind in {
        FIXTURES / "stored" / "imatrix.gguf": "importance matrix",
        FIXTURES / "stored" / "v1.session": "saved session",
        projector: "projector",
    }.items():
        shown = succeed("inspect", path)
        assert shown.startswith(kind) and "problems" not in shown and "None" not in shown


def test_a_file_with_no_tokenizer_is_not_said_to_run(tmp_path):
    path = altered_file(tmp_path / "a.gguf", tiny().gguf(), {keys.MODEL: "t5"})
    assert refusal("run", path, "Hi")
    assert [each["runs"] for each in report(path)["runtimes"].values()] == [False, None]


def test_a_template_may_insist_on_a_system_message(tmp_path):
    template = "{{ raise_exception('no') if messages | length < 2 else messages[1].content }}"
    path = altered_file(tmp_path / "a.gguf", tiny().gguf(), {keys.CHAT_TEMPLATE: template})
    assert (report(path)["problems"], report(path)["tokenizer"]["chat"]["example"]) == ([], "Hi")


def test_the_memory_is_for_no_more_than_the_model_takes():
    found = report(tiny().gguf(), "--context", 10**6)
    assert [memory["context"] for memory in found["memory"]] == [found["context"]]


def test_of_a_file_on_the_hub_only_the_header_is_read(tmp_path):
    path = tiny(intermediate_size=8192).gguf()
    with mock_hub(tmp_path) as hub:
        hub.repos["owner/m-GGUF"] = {"m-F32.gguf": path.read_bytes()}
        found = report("owner/m-GGUF:F32")
        assert 0 < hub.served.total() < path.stat().st_size / 5
    assert found | {"file": ""} == report(path) | {"file": ""}
    assert not list(tmp_path.rglob("*.gguf"))
