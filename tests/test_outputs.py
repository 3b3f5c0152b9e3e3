"""Nothing that the user has is destroyed or replaced."""

import os
import shutil

import pytest

from ggufsmith import Error
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert, quantize, upgrade
from support.command import refusal, succeed
from support.tiny import PROSE, tiny


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def by_name(path):
    return path


def by_symbolic_link(path):
    (link := path.parents[1] / "link.gguf").symlink_to(path)
    return link


def by_hard_link(path):
    (link := path.parents[1] / "link.gguf").hardlink_to(path)
    return link


def by_linked_folder(path):
    (link := path.parents[1] / "link").symlink_to(path.parent)
    return link / ".." / path.parent.name / path.name


def by_folder_yet_to_be_made(path):
    return path.parent / "absent" / ".." / path.name


@pytest.mark.parametrize(
    "reach", [by_name, by_symbolic_link, by_hard_link, by_linked_folder, by_folder_yet_to_be_made]
)
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_no_output_lands_on_a_checkpoints_file(tmp_path, name, reach):
    folder = tiny().copy(tmp_path / "source")
    output, before = reach(folder / name), contents(tmp_path)
    assert "input" in refusal("convert", folder, "-o", output, "--force")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "command",
    [
        "convert SOURCE -t Q4_0 --calibrate TEXT -o TEXT",
        "quantize FILE -t Q4_0 -o FILE",
        "quantize FILE -t F16 --calibrate TEXT -o TEXT",
        "quantize FILE -t Q4_0 --imatrix IMATRIX -o IMATRIX",
        "calibrate FILE --text TEXT -o TEXT",
        "calibrate FILE --text TEXT -o FILE",
        "calibrate SOURCE --text TEXT -o WEIGHTS",
        "upgrade FILE --chat-template TEMPLATE -o TEMPLATE",
    ],
)
def test_no_output_lands_on_any_other_input(tmp_path, command):
    paths = {name: tmp_path / name for name in ("SOURCE", "TEXT", "TEMPLATE", "FILE", "IMATRIX")}
    paths["WEIGHTS"] = tiny().copy(paths["SOURCE"]) / "model.safetensors"
    shutil.copy(PROSE, paths["TEXT"])
    shutil.copy(tiny().gguf(), paths["FILE"])
    paths["TEMPLATE"].write_text("{{ messages[0].content }}")
    succeed("calibrate", paths["FILE"], "--text", PROSE, "--chunks", 1, "-o", paths["IMATRIX"])
    before = contents(tmp_path)
    assert "input" in refusal(*(paths.get(word, word) for word in command.split()), "--force")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch, has_links):
    def no_links(*arguments, **options):
        raise PermissionError

    if not has_links:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        monkeypatch.setattr(os, "link", no_links)
    output = tmp_path / "model.gguf"

    def appear(phase, done, total):
        if done and not output.exists():
            output.write_text("theirs")

    with pytest.raises(Error, match="already exists"):
        convert(tiny().folder, output, progress=appear)
    assert contents(tmp_path) == {output: b"theirs"}
    assert read_gguf(*convert(tiny().folder, tmp_path / "free.gguf")).tensors


def test_a_session_keeps_a_file_that_appears_meanwhile(tmp_path, model, monkeypatch):
    def appear(weights):
        (tmp_path / "saved").write_text("theirs")
        return "print"

    (session := model.session()).feed([1, 2])
    monkeypatch.setattr("ggufsmith.runtime.session_file._fingerprint", appear)
    with pytest.raises(Error, match="already exists"):
        session.save(tmp_path / "saved")
    assert (tmp_path / "saved").read_text() == "theirs"


def test_another_programs_partial_file_is_left_alone(tmp_path):
    (theirs := tmp_path / ".notes.3fa2c1d0.partial").write_text("theirs")
    convert(tiny().folder, tmp_path / "m.gguf")
    assert theirs.exists()


@pytest.mark.parametrize("write", [quantize, upgrade])
def test_a_name_that_the_system_cannot_take_is_an_error(tmp_path, write):
    with pytest.raises(Error, match="null character"):
        write(tiny().gguf(), tmp_path / "a\0.gguf")


def test_a_rewrite_in_place_keeps_the_mode_and_follows_the_link(tmp_path):
    file, link = tmp_path / "model.gguf", tmp_path / "link.gguf"
    shutil.copy(tiny().gguf(), file)
    file.chmod(0o600)
    link.symlink_to(file.name)
    succeed("upgrade", link, "-o", link, "--force", "--set", "general.name=new")
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o600
    assert read_gguf(file).metadata["general.name"] == "new"


def test_a_link_to_nothing_and_a_pipe_are_not_free_names(tmp_path):
    (tmp_path / "link").symlink_to("elsewhere")
    os.mkfifo(tmp_path / "pipe")
    assert "already exists" in refusal("convert", tiny().folder, "-o", tmp_path / "link")
    assert "pipe" in refusal("convert", tiny().folder, "-o", tmp_path / "pipe", "--force")
    assert {path.name for path in tmp_path.iterdir()} == {"link", "pipe"}
