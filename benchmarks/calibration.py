"""Calibrated files against llama-quantize's imatrix files of the same size and the same text.

    python benchmarks/calibration.py wikitext-2-valid.txt wikitext-2-test.txt --work FOLDER

llama-perplexity scores both sides, on text that neither has seen. Whatever FOLDER already holds is
used again; delete the files named `ours*` to measure a change.
"""

import argparse
import json
import re
import statistics
import sysconfig
from pathlib import Path

from charts import divergence_chart
from common import GGUFSMITH, native_tool, print_header, print_row, run, seconds
from models import TRAINED

REPOS = {"GPT-2": TRAINED["gpt2"], "SmolLM2": TRAINED["smollm2"], "Granite": TRAINED["granite"]}
MIXES = {
    "GPT-2": ["Q2_K", "Q3_K_M", "Q4_K_M"],
    "SmolLM2": ["Q4_0", "Q5_K_M"],
    "Granite": ["Q4_K_M"],
}
WAYS = {
    "size": "--calibrate TEXT --size",
    "type": "--calibrate TEXT -t",
    "self": "--calibrate self --size",
    "guess": "--size",
}
HELD_OUT = ("prose", "code", "legal")
SCORED_CHUNKS = 8  # of each text, which makes 6,120 scored tokens in all
PASSAGE = 2000  # characters


def passages(text, count):
    """Spread evenly over the text."""
    step = (len(text) - PASSAGE) // count
    return [text[i * step :][:PASSAGE] for i in range(count)]


def write_texts(work, seen_prose, unseen_prose, licences):
    def joined(paths):
        return "".join(path.read_text() for path in paths)

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = {
        "calibration": passages(joined([seen_prose]), 18) + passages(joined(modules[::2]), 16),
        "prose": passages(joined([unseen_prose]), 16),
        "code": passages(joined(modules[1::2]), 16),
        "legal": passages(joined(p for p in sorted(licences.iterdir()) if not p.is_symlink()), 16),
    }
    for name, parts in texts.items():
        (work / f"{name}.txt").write_text("\n".join(parts))


class Contest:
    """One model's files on both sides, and their scores."""

    def __init__(self, model, work, threads):
        self.repo, self.texts, self.threads = REPOS[model], work, threads
        self.folder = work / model
        self.folder.mkdir(exist_ok=True)

    def made(self, name, command):
        """The file `name`; `command(path)` gives the arguments that write it."""
        path = self.folder / name
        if not path.exists():
            partial = path.with_name(f"partial-{name}")
            run(*command(partial))
            partial.rename(path)
        return path

    def base(self):
        convert = [*GGUFSMITH, "convert", self.repo, "-o"]
        return self.made("base.gguf", lambda path: [*convert, path])

    def llama(self, tool, model, *arguments):
        return [native_tool(tool), "-m", model, "-t", self.threads, "-c", 512, *arguments]

    def theirs(self, mix):
        text = ("-f", self.texts / "calibration.txt", "--no-ppl")
        measure = self.llama("llama-imatrix", self.base(), *text)
        imatrix = self.made("imatrix.gguf", lambda path: [*measure, "-o", path])
        quantize = [native_tool("llama-quantize"), "--imatrix", imatrix, self.base()]
        return self.made(f"theirs-{mix}.gguf", lambda path: [*quantize, path, mix, self.threads])

    def ours(self, name, *options):
        """The files of one `convert` in order of size, and its seconds."""
        folder = self.folder / f"ours-{name}"
        if not (folder / "seconds").exists():
            convert = [*GGUFSMITH, "convert", self.repo, "--threads", self.threads, "--force"]
            taken = seconds(*convert, *options, "-o", f"{folder}/")
            (folder / "seconds").write_text(f"{taken:.0f}")
        files = sorted(folder.glob("*.gguf"), key=lambda path: path.stat().st_size)
        return files, (folder / "seconds").read_text()

    def divergences(self, model):
        """Mean KL from the base on each held-out text."""
        saved = model.with_suffix(".json")
        if not saved.exists():
            saved.write_text(json.dumps([self._divergence(model, text) for text in HELD_OUT]))
        return json.loads(saved.read_text())

    def _divergence(self, model, text):
        options = ("-f", self.texts / f"{text}.txt", "--chunks", SCORED_CHUNKS, "-b", 512)
        options += ("--kl-divergence-base",)
        save = self.llama("llama-perplexity", self.base(), *options)
        logits = self.made(f"{text}.logits", lambda path: [*save, path])
        done = run(*self.llama("llama-perplexity", model, *options, logits, "--kl-divergence"))
        return float(re.search(r"Mean +KLD: +([\d.]+)", done.stdout + done.stderr)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seen_prose", type=Path)
    parser.add_argument("unseen_prose", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--licences", type=Path, default=Path("/usr/share/common-licenses"))
    parser.add_argument("--model", nargs="+", default=["GPT-2", "SmolLM2"], choices=REPOS)
    parser.add_argument("--way", nargs="+", default=["size"], choices=WAYS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="write a plot of KL against size to this SVG")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    write_texts(options.work, options.seen_prose, options.unseen_prose, options.licences)

    print_header("Model", "Mix", "Way", "Their KL", *map(str.title, HELD_OUT), "Mean", "Seconds")
    curves = {}
    for model in options.model:
        contest, mixes = Contest(model, options.work, options.threads), MIXES[model]
        theirs = list(map(contest.theirs, mixes))
        sized = "--size", ",".join(str(path.stat().st_size) for path in theirs)
        text = "--calibrate", options.work / "calibration.txt"
        ways = {
            "size": (*text, *sized),
            "type": (*text, "-t", ",".join(mixes)),
            "self": ("--calibrate", "self", *sized),
            "guess": sized,
        }
        sides = {"llama-quantize --imatrix": theirs}
        for way in options.way:
            ours, taken = contest.ours(way, *ways[way])
            sides[WAYS[way]] = ours
            for mix, our, their in zip(mixes, ours, theirs, strict=True):
                kls = contest.divergences(their)
                ratios = [a / b for a, b in zip(contest.divergences(our), kls, strict=True)]
                cells = (f"{ratio:.2f}" for ratio in (*ratios, statistics.mean(ratios)))
                print_row(
                    model, mix, f"`{WAYS[way]}`", f"{statistics.mean(kls):.4f}", *cells, taken
                )
        curves[model] = {
            side: [(f.stat().st_size, statistics.mean(contest.divergences(f))) for f in files]
            for side, files in sides.items()
        }
    if options.chart:
        divergence_chart(curves, options.chart)


if __name__ == "__main__":
    main()
