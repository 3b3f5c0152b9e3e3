"""The manifest, the card, the plot and the Modelfile."""

import hashlib
import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from ggufsmith.container import read_gguf
from ggufsmith.evaluate.footprint import footprint
from ggufsmith.jobs.card import card
from support.batches import job_file, run_here
from support.command import succeed
from support.embedders import embedder
from support.tiny import PROSE, tiny


def test_the_manifest_and_the_card_hold_what_was_measured(tmp_path, llama):
    (llama / "README.md").write_text("---\nlicense: apache-2.0\nlanguage: [en]\n---\n")
    run_here(job_file(tmp_path, llama, evaluation_text=PROSE))
    folder = tmp_path / "out" / "llama"
    manifest = json.loads((folder / "manifest.json").read_text())
    card = ModelCard.load(folder / "README.md")
    assert (manifest["source"], manifest["license"]) == ("llama", "apache-2.0")
    assert (card.data.license, card.data.language) == ("apache-2.0", ["en"])
    assert [output["type"] for output in manifest["outputs"]] == ["Q4_0", "Q8_0"]
    for output in manifest["outputs"]:
        (file,) = output["files"]
        data = (folder / file["name"]).read_bytes()
        assert (file["size"], file["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
        scoring = "perplexity", folder / file["name"], "--text", PROSE, "--base", llama
        assert output["quality"] == json.loads(succeed(*scoring, "--chunks", 16, "--json"))
        assert f"{output['quality']['kl']:.5f}" in card.text
    circles = ElementTree.parse(folder / "quality.svg").findall("{*}circle")
    (x4, y4), (x8, y8) = [(int(c.get("cx")), int(c.get("cy"))) for c in circles]
    assert x4 < x8
    assert y4 < y8
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "[click](https://example.com) ![x](https://example.com/x.png)",
        "a\n\n# Title\n---\n| b |",
        "`code` **bold** _slanted_ &amp; \\* \x1b[31m",
    ],
)
def test_text_from_the_source_stays_text(tmp_path, llama, text):
    (llama / "README.md").write_text(f"---\nlicense: {json.dumps(text)}\n---\n")
    run_here(job_file(tmp_path, llama))
    card = ModelCard.load(tmp_path / "out" / "llama" / "README.md")
    assert card.data.license is None
    (line,) = (t for t in MarkdownIt().parse(card.text) if t.content.startswith("Licence"))
    assert {child.type for child in line.children} == {"text"}
    shown = "".join(child.content for child in line.children)
    assert shown == "Licence: " + text.replace("\n", "\\n").replace("\x1b", "\\x1b")


@pytest.mark.parametrize(
    ("written", "fields"),
    [
        ("MIT", ("mit", None)),
        ("Our_Own-1.0", ("other", "our-own-1.0")),
        ("[mit, llama2]", ("other", "mit-and-llama2")),
    ],
)
def test_a_folders_licence_gets_a_form_that_the_hub_takes(tmp_path, llama, written, fields):
    (llama / "README.md").write_text(f"---\nlicense: {written}\n---\n")
    run_here(job_file(tmp_path, llama))
    data = ModelCard.load(tmp_path / "out" / "llama" / "README.md").data
    assert (data.license, data.license_name) == fields


def test_the_card_leads_with_the_best_file_for_each_amount_of_memory(tmp_path):
    model = tiny("llama", max_position_embeddings=8192)
    run_here(job_file(tmp_path, model.folder, types="Q8_0,Q4_0,Q5_0", evaluation_text=PROSE))
    folder = tmp_path / "out" / "llama"
    manifest = json.loads((folder / "manifest.json").read_text())
    text = ModelCard.load(folder / "README.md").text
    titles = ["Which file to pick", "Files", "Running", "About this model"]
    assert re.findall("^## (.*)", text, re.MULTILINE) == titles
    assert "| Memory for 4,096 tokens | Memory for 8,192 tokens |" in text
    picks = re.findall(r"^\| (\d+) MB \| (\d+) MB \| \[(.*)\]", text, re.MULTILINE)
    assert [name for *_, name in picks] == [f"llama-Q{bits}_0.gguf" for bits in (4, 5, 8)]
    for *stated, name in picks:
        for megabytes, context in zip(stated, (4096, 8192), strict=True):
            needed = footprint(read_gguf(folder / name), context).total
            assert needed <= int(megabytes) * 10**6 < needed + 10**6
    manifest["outputs"][1]["quality"]["kl"] = 9
    picked, _, rest = card(manifest, None).partition("## Files")
    assert ("Q5_0" in picked, "Q5_0" in rest) == (False, True)


def test_an_embedders_card_embeds(tmp_path, monkeypatch):
    run_here(job_file(tmp_path, embedder(tmp_path / "bert"), types="F16"))
    monkeypatch.chdir(tmp_path / "out" / "bert")
    found = ModelCard.load("README.md")
    assert found.data.pipeline_tag == "feature-extraction"
    (command,) = re.findall("^ggufsmith (embed .*)", found.text, re.MULTILINE)
    assert json.loads(succeed(*shlex.split(command)))


def test_a_file_that_llama_cpp_cannot_load_says_so(tmp_path):
    run_here(job_file(tmp_path, tiny("opt-350m").folder))
    folder = tmp_path / "out" / "opt-350m"
    assert "- Runs in llama.cpp: no; " in (folder / "README.md").read_text()
    assert not (folder / "Modelfile").exists()


def test_an_edited_card_is_never_lost(tmp_path, llama):
    run_here(path := job_file(tmp_path, llama))
    card = tmp_path / "out" / "llama" / "README.md"
    first = card.read_text()
    card.unlink()
    run_here(path)
    assert card.read_text() == first
    card.write_text("My words")
    card.with_name("llama-Q8_0.gguf").unlink()
    run_here(path)
    assert card.read_text() == "My words"
    warnings = run_here(job_file(tmp_path, llama, types="Q8_0,F16"))["llama"].outcome.warnings
    assert "llama-F16.gguf" in card.read_text()
    assert [kept.read_text() for kept in tmp_path.glob("out/.ggufsmith/*.md")] == ["My words"]
    assert any("leaves out llama-Q4_0.gguf" in warning for warning in warnings)


def test_the_commands_for_a_fit_file_keep_it_within_its_memory(tmp_path, llama, monkeypatch):
    run_here(job_file(tmp_path, llama, types=[], fit="1GB", context=64, cache_type="q8_0"))
    monkeypatch.chdir(tmp_path / "out" / "llama")
    text = ModelCard.load("README.md").text
    assert "llama-server -m llama-fit-1GB.gguf -c 64 -ctk q8_0 -ctv q8_0\n" in text
    assert "ggufsmith chat llama-fit-1GB.gguf --context 64 --cache-type q8_0\n" in text
    assert "PARAMETER num_ctx 64\n" in Path("Modelfile").read_text()
