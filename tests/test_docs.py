"""Runs each page's examples in order, as they are written, beside tiny stand-ins for their files.

A folder that is named like a repo takes its place. scripts/check-install runs the README's first
command. A benchmark's options are only looked for in its source, and other programs are not run.
"""

import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from ggufsmith.cli import app
from support.command import succeed
from support.edits import load_state
from support.embedders import MINILM, embedder
from support.old_formats import llama_pieces, old_llama
from support.tiny import FIXTURES, tiny

ROOT = FIXTURES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_MORE_HARDWARE = {"--ray", "cuda"}  # so these commands are only parsed
LONG = {"max_position_embeddings": 1024}


@pytest.fixture(scope="module")
def props(tmp_path_factory):
    import peft
    import transformers

    folder = tmp_path_factory.mktemp("props")
    chat_model = tiny("qwen2", **LONG)
    chat_model.copy(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    chat_model.copy(folder / "ibm-granite" / "granite-3.1-1b-a400m-instruct")
    embedder(folder / MINILM)
    tiny("gpt2").copy(folder / "openai-community" / "gpt2")
    shutil.copy(chat_model.gguf(), folder / "model.gguf")
    published = folder / "bartowski" / "SmolLM2-135M-Instruct-GGUF"
    published.mkdir(parents=True)
    for type in ("Q4_K_M", "Q8_0"):
        shutil.copy(chat_model.gguf(), published / f"SmolLM2-135M-Instruct-{type}.gguf")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny().copy(folder / "my-base"))
    adapter = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, adapter).save_pretrained(folder / "my-adapter")
    state = {name: tensor.numpy() for name, tensor in load_state(tiny().folder).items()}
    (folder / "old-llama.bin").write_bytes(old_llama(tiny().config, state, llama_pieces()))
    shutil.copy(FIXTURES / "prose.txt", folder / "text.txt")
    (folder / "documents.jsonl").write_text('{"text": "One small document."}\n')
    (folder / "schema.json").write_text('{"enum": ["Rome", "Pisa"]}')
    (folder / "tools.json").write_text('[{"type": "function", "function": {"name": "now"}}]')
    (folder / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return folder


def start_server(arguments, stack):
    """On a free port, which is returned."""
    command = [sys.executable, "-m", "ggufsmith", *arguments, "--port", "0"]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(server.kill)
    line = next(line for line in server.stderr if line.startswith("Serving"))
    return re.search(r":(\d+)/v1", line)[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, props, tmp_path, monkeypatch):
    text, names, port = page.read_text(), {}, "8000"
    monkeypatch.chdir(shutil.copytree(props, tmp_path / "here"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    text = re.sub(r"--size \d+MB", "--size 200kB", text)  # which binds the stand-ins too
    with ExitStack() as stack:
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if language == "toml":
                Path("jobs.toml").write_text(code)
            elif language == "python" and not code.startswith("class "):  # tests/arch checks that
                if saved_as := re.match(r"# (\w+\.py)\n", code):  # a later block may import it
                    Path(saved_as[1]).write_text(code)
                exec(code.replace(":8000", f":{port}"), names)
            for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
                program, *arguments = shlex.split(line, comments=True) or [""]
                if program != "ggufsmith":
                    continue
                arguments = arguments[: arguments.index(">")] if ">" in arguments else arguments
                if NEEDS_MORE_HARDWARE & set(arguments):
                    command = typer.main.get_command(app).commands[arguments[0]]
                    command.make_context(arguments[0], arguments[1:])
                elif arguments[0] == "serve":
                    port = start_server(arguments, stack)
                else:
                    succeed(*arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for path in re.findall(r"\b(?:benchmarks|scripts|tests)/[a-z][\w./-]*\w", text):
        assert (ROOT / path).exists()
    for path in re.findall(r"`([\w/]*test_\w+\.py)`", text):
        assert (ROOT / "tests" / path.removeprefix("tests/")).exists()


def test_benchmarks_have_the_options_that_are_named():
    commands = re.findall(
        r"python (benchmarks/\w+\.py)([^`\n]*)", "".join(map(Path.read_text, PAGES))
    )
    assert commands
    for script, arguments in commands:
        for option in re.findall(r"--[\w-]+", arguments):
            assert f'"{option}"' in (ROOT / script).read_text()


def test_benchmarks_import():
    """Nothing else in CI would notice that a name they use has moved."""
    names = [path.stem for path in (ROOT / "benchmarks").glob("*.py")]
    subprocess.run(
        [sys.executable, "-c", f"import {', '.join(names)}"], cwd=ROOT / "benchmarks", check=True
    )


def test_no_two_pages_write_the_same_file():
    """A reader goes from one to the next in one folder."""
    made = [set(re.findall(r'(?:-o |", ")([\w-]+\.gguf)', page.read_text())) for page in PAGES]
    assert sum(map(len, made)) == len(set().union(*made))
