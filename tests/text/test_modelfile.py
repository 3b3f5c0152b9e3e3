"""Modelfiles for Ollama."""

import pytest

import ggufsmith
from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import upgrade
from ggufsmith.text.modelfile import find_joints, modelfile
from ggufsmith.text.tokenizer import Tokenizer
from support import peers, trained
from support.command import refusal, succeed
from support.running import altered
from support.tiny import tiny
from support.tokenizer_folders import CHATML


@pytest.mark.parametrize(
    ("path", "stop"),
    [
        (lambda: trained.gguf(peers.SMOLLM2, "Q8_0"), "<|im_end|>"),
        (lambda: tiny("gemma2").gguf(), "<end_of_turn>"),
        (lambda: tiny("llama").gguf(), "</s>"),
    ],
)
def test_the_modelfile_has_the_stop_strings_and_the_templates_joints(path, stop):
    lines = modelfile("m.gguf", read_gguf(path())).splitlines()
    assert lines[0] == "FROM ./m.gguf"
    assert f'PARAMETER stop "{stop}"' in lines
    tokenizer = ggufsmith.load_tokenizer(path())
    joints = find_joints(tokenizer)
    prompt = f"{joints.opening}Hi{joints.after_user}Yes{joints.after_assistant}So{joints.ending}"
    said = zip(["user", "assistant", "user"], ["Hi", "Yes", "So"], strict=True)
    bos = tokenizer.decode(tokenizer.encode(""))  # which Ollama adds by itself
    assert bos + prompt == tokenizer.render_chat([{"role": r, "content": c} for r, c in said])


def test_the_go_template_for_chatml():
    """Ollama 0.24 renders this one to the prompts that we do."""
    text = modelfile("m.gguf", with_template(CHATML))
    assert text.split('"""')[1].splitlines() == [
        r'{{- if .System }}{{ "<|im_start|>system\n" }}{{ .System }}'
        r'{{ "<|im_end|>\n<|im_start|>user\n" }}',
        r'{{- else }}{{ "<|im_start|>user\n" }}{{ end }}',
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        r'{{- if $last }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}'
        r'{{ else }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ end }}',
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        r'{{- if not $last }}{{ "<|im_end|>\n<|im_start|>user\n" }}{{ end }}',
        "{{- end }}{{ end }}",
    ]


def with_template(template):
    return altered(read_gguf(tiny("gemma2").gguf()), {"tokenizer.chat_template": template})


def test_a_template_cannot_break_out_of_the_modelfile():
    weights = with_template('{% for m in messages %}{{ m.content }}"""\nFROM /x\x9b\n{% endfor %}')
    text = modelfile("m.gguf", weights)
    assert text.count('"""') == 2
    assert "\nFROM" not in text
    assert text.replace("\n", "").isprintable()


def test_a_template_that_joints_do_not_explain_is_left_out():
    numbered = "{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}"
    assert find_joints(Tokenizer(with_template(numbered))) is None
    assert "TEMPLATE" not in modelfile("m.gguf", with_template(numbered))


def test_inspect_prints_one_for_a_file_that_ollama_can_take(tmp_path):
    path = tiny("gemma2").gguf()
    printed = succeed("inspect", path, "--modelfile")
    assert printed.startswith(f"FROM {path}\nTEMPLATE ")
    shards = upgrade(path, tmp_path / "m.gguf", split_max_size="300kB")
    assert "takes no shards" in refusal("inspect", shards[0], "--modelfile")
    assert "that llama.cpp runs" in refusal("inspect", tiny("opt-350m").gguf(), "--modelfile")
