"""Perplexity and KL, against transformers' logits and against llama-perplexity."""

import json
import re
import subprocess

import numpy as np
import pytest

from ggufsmith.container.reader import read_gguf
from ggufsmith.text.tokenizer import Tokenizer
from support import peers, trained
from support.command import refusal, succeed
from support.measures import log_softmax
from support.tiny import PROSE, tiny, transformers_logits


def score(model, *options):
    return json.loads(succeed("perplexity", model, "--text", PROSE, "--json", *options))


def stock_perplexity(model, last_words, *options):
    command = [peers.stock_tool("llama-perplexity"), "-m", model, "-f", PROSE, "-t", 1, *options]
    command += ["-c", 64, "-b", 64, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    for _ in range(20):  # it exits without waiting for the thread that prints its report
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        if last_words in done.stdout + done.stderr:
            return done.stdout + done.stderr
    return pytest.fail(f"llama-perplexity never printed {last_words!r}")


def figures(label, report):
    """The number after `label`, and its standard error."""
    found = re.search(rf"{label}\s*([\d.]+) (?:\+/-|±)\s*([\d.]+)", report)
    return float(found[1]), float(found[2])


def test_f32_perplexity_of_a_trained_model_is_transformers():
    ids, logits = trained.reference(peers.SMOLLM2)  # one chunk, which takes two steps
    expected = np.exp(-log_softmax(logits)[np.arange(150, 299), ids[151:]].mean())
    report = score(trained.gguf(peers.SMOLLM2, "F32"), "--context", 300, "--chunks", 1)
    assert report["tokens"] == 149
    assert report["perplexity"] == pytest.approx(expected, rel=0.017e-2)


def test_divergence_is_that_of_transformers_logits():
    base, model = tiny(), tiny(rope_theta=900.0)
    ids = Tokenizer(read_gguf(base.gguf())).encode(PROSE.read_text())
    chunks = [[ids[0], *ids[start + 1 : start + 40]] for start in (0, 40, 80)]  # each with a BOS
    p, q = (
        np.concatenate([log_softmax(transformers_logits(t.model, c))[20:39] for c in chunks])
        for t in (base, model)
    )
    kl = (np.exp(p) * (p - q)).sum(-1)
    options = ("--context", 40, "--chunks", 3, "--backend", "numpy")
    report = score(model.gguf(), "--base", base.folder, *options)
    assert report["kl"] == pytest.approx(kl.mean(), rel=1e-3)
    assert report["kl_error"] == pytest.approx(kl.std(ddof=1) / len(kl) ** 0.5, rel=1e-3)
    assert report["kl_99th_percentile"] == pytest.approx(np.percentile(kl, 99), rel=1e-3)
    assert report["top1_agreement"] == (p.argmax(-1) == q.argmax(-1)).mean() < 1
    following = np.concatenate([chunk[21:] for chunk in chunks])
    surprise = -p[np.arange(len(p)), following].mean()
    assert report["base_perplexity"] == pytest.approx(np.exp(surprise), rel=1e-5)


def test_figures_are_those_of_llama_perplexity(tmp_path):
    base, model = tiny().gguf(), tiny(rope_theta=500.0).gguf()
    saved = ("--kl-divergence-base", tmp_path / "logits")
    plain = stock_perplexity(base, "Final estimate", *saved)
    compared = stock_perplexity(model, "Same top p:", *saved, "--kl-divergence")
    report = score(model, "--base", base, "--context", 64, "--backend", "numpy")

    def ours(key, scale=1):
        return pytest.approx((scale * report[key], scale * report[f"{key}_error"]), rel=2e-3)

    assert figures("Final estimate: PPL =", plain) == ours("base_perplexity")
    assert figures(r"Mean PPL\(Q\)\s*:", compared) == ours("perplexity")
    assert figures("Mean    KLD:", compared) == ours("kl")
    assert figures("Same top p:", compared) == ours("top1_agreement", 100)


def test_a_model_does_not_diverge_from_itself():
    report = succeed("perplexity", tiny().gguf(), "--text", PROSE, "--base", tiny().gguf())
    assert re.search(r"mean KL +0\.000000", report)
    assert re.search(r"top-1 agreement +100\.00%", report)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--context", 257], "from 4 to 256"),
        (["--context", 0], "from 4 to 256"),
        (["--chunks", 0], "choose 1 or more"),
        (["--text", "absent.txt"], "absent.txt: cannot read"),
        (["--text", "/dev/null"], "do not fill one chunk of 256"),
    ],
)
def test_refuses(options, cause):
    assert cause in refusal("perplexity", tiny().gguf(), "--text", PROSE, *options)


@pytest.mark.parametrize("command", ["perplexity", "calibrate"])
def test_a_short_text_is_offered_a_context_that_it_fills(command, tmp_path):
    (text := tmp_path / "short.txt").write_text("The ferry left at dawn, and came back at dusk.")
    output = ["-o", tmp_path / "imatrix.gguf"] * (command == "calibrate")
    arguments = command, tiny().gguf(), *output, "--text"
    assert refusal(*arguments, "/dev/null").endswith("use a longer text")
    (most,) = re.findall(r"or a --context of at most (\d+)$", refusal(*arguments, text))
    succeed(*arguments, text, "--context", most)


def test_a_short_text_is_offered_no_context_where_that_means_something_else(tmp_path):
    (text := tmp_path / "short.txt").write_text("The ferry left at dawn, and came back at dusk.")
    said = refusal("convert", tiny().folder, "-t", "Q4_0", "--calibrate", text, "-o", tmp_path)
    assert said.endswith("use a longer text")


def test_refuses_a_base_with_another_vocabulary():
    other = tiny(vocab_size=544).gguf()
    assert "vocabulary" in refusal("perplexity", tiny().gguf(), "--text", PROSE, "--base", other)


# The first two have heads of more than one op, and the last hands on more than the stream.
@pytest.mark.parametrize("name", ["gemma2", "opt-350m", "gemma4"])
def test_a_base_that_is_run_in_groups_gives_the_same_figures(name, monkeypatch):
    model, options = tiny(name), ("--context", 16, "--chunks", 5)
    whole = score(model.gguf("Q4_0"), "--base", model.folder, *options)
    monkeypatch.setattr("ggufsmith.runtime.layerwise.HELD_TOKENS", 32)
    assert score(model.gguf("Q4_0"), "--base", model.folder, *options) == whole
    assert whole["base_perplexity"] == pytest.approx(score(model.gguf(), *options)["perplexity"])


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_base_reads_a_chunk_that_is_longer_than_a_step(name, tmp_path):
    model = tiny(name, max_position_embeddings=2048).gguf()
    (tmp_path / "long.txt").write_text(PROSE.read_text() * 4)
    report = score(model, "--base", model, "--text", tmp_path / "long.txt", "--context", 1500)
    assert report["chunks"] > 1
    assert (report["kl"], report["base_perplexity"]) == (0, report["perplexity"])
