"""The commonest mistakes get one line each, and leave nothing behind."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import refusal
from support.tiny import tiny


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield
    assert not list((tmp_path / "here").iterdir())


def test_a_missing_folder(here):
    assert "./absent: no such folder" in refusal("convert", "./absent")


def test_an_unknown_architecture_lists_the_known_ones(here, tmp_path):
    changes = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    line = refusal("convert", tiny().copy(tmp_path / "mamba", **changes))
    assert all(name in line.lower() for name in ("mamba", "llama", "gemma2", "opt"))


@pytest.mark.parametrize("name", ["llama", "opt-350m"])  # the second has a warning to give
def test_an_unknown_type(here, name):
    assert "no type 'Q9'; choose from" in refusal("convert", tiny(name).folder, "-t", "Q9")


def test_an_output_that_exists(tmp_path):
    (path := tmp_path / "mine.gguf").write_text("mine")
    assert "--force" in refusal("convert", tiny("opt-350m").folder, "-o", path)
    assert path.read_text() == "mine"


@pytest.mark.parametrize("command", [["inspect"], ["run", "Hi"], ["quantize", "-t", "Q8_0"]])
def test_a_file_that_is_no_gguf(here, tmp_path, command):
    (path := tmp_path / "page.gguf").write_text("<html>Not found</html>" * 9)
    assert str(path) in refusal(command[0], path, *command[1:])


def test_a_prompt_longer_than_the_context(here):
    assert "context" in refusal("run", tiny().gguf(), "word " * 50, "--context", 16)


def test_help_loads_nothing_heavy():
    code = "import sys, ggufsmith.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pydantic", "torch", "huggingface_hub", "gguf"} & set(loaded)


@pytest.mark.parametrize("command", [["run", "-"], ["chat"]])
def test_standard_input_that_is_no_text(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    assert "standard input" in refusal(command[0], tiny().gguf(), *command[1:])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_standard_output_on_a_full_disk():
    command = [sys.executable, "-m", "ggufsmith", "inspect", tiny().gguf()]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "error: standard output: No space left on device; check the disk\n"
