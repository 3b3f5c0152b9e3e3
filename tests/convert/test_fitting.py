"""`--fit`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ggufsmith.container import read_gguf
from ggufsmith.container.types import Q8_0
from ggufsmith.convert import convert, quantize
from ggufsmith.evaluate.footprint import footprint
from ggufsmith.quantities import byte_count
from support import peers
from support.command import attempt, refusal, succeed
from support.running import altered_file
from support.tiny import PROSE, tiny

CHAT_TO_THE_END = """
import sys, psutil, ggufsmith
model = ggufsmith.load(sys.argv[1], context=int(sys.argv[2]))
ids = model.tokenizer.encode(open(sys.argv[3]).read() * 9)[: model.context - 64]
answer = model.chat([{"role": "user", "content": model.tokenizer.decode(ids)}], ignore_eos=True)
assert answer.prompt_tokens + answer.completion_tokens == model.context
for process in psutil.Process(), *psutil.Process().children():
    print(open(f"/proc/{process.pid}/status").read())
"""


def long_model():
    return tiny(max_position_embeddings=8192)


def needs(type, context, **options):
    return footprint(read_gguf(long_model().gguf(type)), context, **options).total


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
def test_the_peak_at_a_full_context_is_most_of_the_budget(tmp_path):
    source, context = peers.checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"), 1300
    (path,) = convert(source, tmp_path, fit="290MB", context=context)
    command = [sys.executable, "-c", CHAT_TO_THE_END, path, str(context), PROSE]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    peak = 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", printed)))
    assert 0.75 * 290e6 < peak < 290e6


def test_a_budget_is_filled_and_a_smaller_cache_leaves_more_for_the_weights(tmp_path):
    budget, sizes = needs("Q4_1", 256), []
    for context, cache_type in (256, "f16"), (256, "q8_0"), (128, "q8_0"):
        options = {"context": context, "cache_type": cache_type, "force": True}
        (path,) = convert(long_model().folder, tmp_path, fit=budget, **options)
        assert path.name == f"llama-fit-{budget}.gguf"
        sizes.append(path.stat().st_size)
        if cache_type == "f16":
            assert budget - 0.02 * sizes[0] < footprint(read_gguf(path), context).total <= budget
    assert sizes[0] < sizes[1] < sizes[2]


def test_it_says_how_the_memory_is_spent(tmp_path):
    arguments = "--fit", "1GB", "--cache-type", "q8_0", "-o", tmp_path / "a b.gguf"
    planned = succeed("quantize", long_model().gguf(), *arguments, "--dry-run")
    report = succeed("quantize", long_model().gguf(), *arguments).partition("\n\n")[2]
    assert planned.endswith(report)
    total, budget, *parts = (byte_count(x, "") for x in re.findall(r"[\d.]+ [kMG]B", report))
    assert (budget, len(parts)) == (1e9, 4)
    assert total == pytest.approx(sum(parts), rel=1e-3)
    assert total == pytest.approx(needs("F32", 4096, cache_type=Q8_0), rel=1e-3)
    assert report.endswith("--context 4096 --cache-type q8_0\n")


def test_each_way_out_of_a_refusal_works_and_none_is_too_modest(tmp_path):
    command = ["convert", long_model().folder, "-o", tmp_path, "--dry-run"]
    command += ["--fit", needs("Q4_0", 3000), "--context", 8192]
    line = refusal(*command)
    assert "nothing fits" in line and "with 8,192 tokens" in line
    ways = [way.split() for way in re.findall(r"with (--[^,]+)", line)]
    assert [way[0] for way in ways] == ["--fit", "--context", "--cache-type"]
    for way in ways:
        succeed(*command, *way)
    for *way, context in ways[1:]:
        assert "nothing fits" in refusal(*command, *way, int(context) + 256)
    assert "--context" not in refusal(*command, "--fit", "1MB")


def test_a_context_past_the_trained_one_is_cut_to_it(tmp_path):
    trained = tiny("gpt2").model.config.n_positions
    outcome = attempt("convert", tiny("gpt2").folder, "-o", tmp_path, "--fit=1GB", "--context=9999")
    assert f"the {trained} tokens it was trained on" in outcome.err
    assert outcome.out.endswith(f"--context {trained}\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--fit", "much"], "--fit much: expected a size"),
        (["--fit", "1GB", "--context", 0], "--context cannot be 0"),
        (["--fit", "1GB", "--cache-type", "q4_0"], "choose f16 or q8_0"),
        (["--context", 512], "add --fit"),
        (["--cache-type", "q8_0", "-t", "Q4_0"], "add --fit"),
    ],
)
def test_bad_options_are_refused_before_any_download(arguments, words):
    assert words in refusal("convert", "no such folder", *arguments)


def test_an_architecture_that_we_cannot_run_takes_a_size_instead(tmp_path):
    path = altered_file(tmp_path / "a.gguf", tiny().gguf(), {"general.architecture": "falcon"})
    assert re.search("falcon.*--size", refusal("quantize", path, "--fit", "1GB"))
    assert quantize(path, tmp_path, size="1GB")


def test_a_refusal_offers_only_what_would_help(tmp_path):
    command = "quantize", tiny().gguf("Q8_0"), "-o", tmp_path / "a.gguf", "--fit"
    budget, more = re.search(r"with --fit (\w+).*add (\S+) too", refusal(*command, "1MB")).groups()
    succeed(*command, budget, more)
    pinned = "convert", tiny().folder, "--fit", "1MB", "--tensor-type", "*=F32", "--dry-run"
    assert "--calibrate" not in refusal(*pinned)
