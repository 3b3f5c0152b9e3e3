"""Odd paths, closed descriptors and an ASCII locale end in success or in one line."""

import os
import shutil
import subprocess
import sys

import pytest

from ggufsmith.container import read_gguf
from support.batches import job_file
from support.command import attempt, succeed
from support.edits import same_model
from support.tiny import PROSE, tiny

LATIN_1 = os.fsdecode(b"caf\xe9")
ODD = [
    "loop",
    "loop/x",
    "~no-such-account/x",
    "file/x",
    "x" * 300,
    "y/" * 3000,
    "",
    LATIN_1,
    "a\nb",
]
COMMANDS = [
    "convert ODD", "convert SOURCE -o ODD", "convert SOURCE -t Q8_0,Q4_0 -o ODD",
    "convert SOURCE --lora ODD", "upgrade FILE -o new --chat-template ODD",
    "convert SOURCE -t Q4_0 --imatrix ODD", "convert SOURCE -t Q4_0 --calibrate ODD",
    "quantize ODD -t Q4_0", "quantize FILE -t Q4_0 -o ODD", "upgrade ODD -o new",
    "upgrade FILE -o ODD", "inspect ODD", "run ODD hi", "batch ODD", "bench ODD",
    "verify ODD --against SOURCE", "verify FILE --against ODD", "perplexity ODD --text TEXT",
    "perplexity FILE --text ODD", "perplexity FILE --text TEXT --base ODD",
    "calibrate FILE --text ODD -o new", "calibrate FILE --text TEXT --chunks 1 -o ODD",
    "serve ODD --port 0",
]  # fmt: skip


@pytest.mark.parametrize("command", COMMANDS)
def test_an_odd_path(tmp_path, monkeypatch, command):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    words = {"SOURCE": tiny().folder, "FILE": tiny().gguf(), "TEXT": PROSE}
    for number, odd in enumerate(ODD):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        (folder / "loop").symlink_to("loop")
        (folder / "file").touch()
        outcome = attempt(*((words | {"ODD": odd}).get(word, word) for word in command.split()))
        assert outcome.status == 0 or len(outcome.err.splitlines()) == 1, odd


def test_a_name_that_is_not_utf8_is_stored_as_text(tmp_path):
    folder = tiny().copy(tmp_path / LATIN_1)
    succeed("convert", folder, "-o", tmp_path / "m.gguf")
    assert read_gguf(tmp_path / "m.gguf").metadata["general.name"] == "caf\ufffd"
    shutil.copy(PROSE, text := tmp_path / f"{LATIN_1}.txt")
    succeed("calibrate", folder, "--text", text, "--chunks", 1, "-o", imatrix := folder / LATIN_1)
    succeed("convert", folder, "-t", "Q4_0", "--imatrix", imatrix, "-o", tmp_path / "q.gguf")
    for path in imatrix, tmp_path / "q.gguf":
        assert b"caf\xe9" not in path.read_bytes()


def test_a_batch_in_a_folder_whose_name_is_not_utf8(tmp_path):
    path = job_file(tmp_path / LATIN_1, "source", types=["Q8_0"])
    tiny().copy(path.with_name("source"))
    for _ in range(2):
        succeed("batch", path, "--json")
    for page in [*path.parent.rglob("out/**/*.json"), *path.parent.rglob("out/**/*.md")]:
        assert "\\udc" not in page.read_text()


def run(*arguments, **options):
    command = [sys.executable, "-m", "ggufsmith", *arguments]
    done = subprocess.run(command, capture_output=True, timeout=120, **options)
    assert b"Traceback" not in done.stderr
    return done


@pytest.mark.parametrize("closed", [(0,), (1,), (2,), (0, 1, 2)])
def test_closed_descriptors(tmp_path, closed):
    def close():
        for descriptor in closed:
            os.close(descriptor)

    assert not run("convert", tiny().folder, "-o", tmp_path / "m.gguf", preexec_fn=close).returncode
    assert same_model(tmp_path / "m.gguf", tiny().gguf())
    run("run", tiny().gguf(), "-", "-n", "1", preexec_fn=close, stdin=subprocess.DEVNULL)


def test_an_ascii_locale(tmp_path):
    ascii = {"env": os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}}
    folder, output = tiny().copy(tmp_path / "café"), tmp_path / "m.gguf"
    run("convert", folder, "-o", output, check=True, **ascii)
    run("upgrade", output, "-o", output, "--force", "--set", "general.author=Zoë", **ascii)
    metadata = read_gguf(output).metadata
    assert (metadata["general.name"], metadata["general.author"]) == ("café", "Zoë")
    run("inspect", output, check=True, **ascii)
    run("run", output, "café", "-n", "1", **ascii)
    done = run("batch", job_file(tmp_path, {"source": tiny().folder, "name": "café"}), **ascii)
    assert done.returncode and b"PYTHONUTF8=1" in done.stderr
