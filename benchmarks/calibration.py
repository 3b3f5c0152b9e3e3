"""Calibrated files against llama-quantize's imatrix files of the same size and the same text.

    python benchmarks/calibration.py wikitext-2-valid.txt wikitext-2-test.txt --work FOLDER

Both sides are scored in stock llama.cpp against transformers, on text that neither has seen.
Whatever FOLDER already holds is used again; delete what is named `ours*` to measure a change.
"""

import argparse
import statistics
import sysconfig
from pathlib import Path

from charts import divergence_chart
from common import GGUFSMITH, native_tool, print_header, print_row, seconds
from ggufsmith.calibrate.common_text import COMMON_TEXT
from models import TRAINED
from scoring import Scorer

REPOS = {
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Granite": TRAINED["granite"],
    "SmolLM2-135M": TRAINED["smollm2"],
    "GPT-2": TRAINED["gpt2"],
}
MIXES = {  # the smallest first
    "SmolLM2-1.7B": ["IQ2_M", "IQ3_XXS", "Q4_K_M"],
    "Granite": ["IQ3_XXS", "Q4_K_M"],
    "SmolLM2-135M": ["Q4_0", "Q5_K_M"],
    "GPT-2": ["IQ2_M", "IQ3_XXS", "Q4_K_M"],
}
WAYS = {
    "size": "--calibrate TEXT --size",
    "high": "--calibrate TEXT --size --effort high",
    "type": "--calibrate TEXT -t",
    "imatrix": "--imatrix THEIRS -t",
    "self": "--calibrate self --size",
    "guess": "--size",
}
PASSAGE = 2000  # characters
SCORED_PASSAGES = 4  # of each kind of text


def passages(paths, count, length=PASSAGE):
    """Spread evenly over the files."""
    text = "".join(path.read_text() for path in paths)
    step = (len(text) - length) // count
    return [text[i * step :][:length] for i in range(count)]


def texts(seen_prose, unseen_prose, licences):
    """The calibration text, of about 8,000 tokens, and passages of each kind to score."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    legal = [path for path in sorted(licences.iterdir()) if not path.is_symlink()]
    unseen = {"Prose": [unseen_prose], "Code": modules[1::2], "Legal": legal}
    return "\n".join(passages([seen_prose], 8) + passages(modules[::2], 8)), {
        kind: passages(paths, SCORED_PASSAGES, 2 * PASSAGE) for kind, paths in unseen.items()
    }


class Contest:
    """One model's files on both sides, and the seconds that each took."""

    def __init__(self, model, work, threads):
        self.repo, self.text, self.threads = REPOS[model], work / "calibration.txt", threads
        self.folder = work / model
        self.folder.mkdir(exist_ok=True)

    def made(self, name, command):
        """The file or folder `name`; `command(path)` gives the arguments that write it."""
        path = self.folder / name
        if not path.exists():
            partial = path.with_name(f"partial-{name}")
            Path(f"{path}.seconds").write_text(f"{seconds(*command(partial)):.0f}")
            partial.rename(path)
        return path

    def base(self):
        convert = [*GGUFSMITH, "convert", self.repo, "-o"]
        return self.made("base.gguf", lambda path: [*convert, path])

    def imatrix(self):
        measure = [native_tool("llama-imatrix"), "-m", self.base(), "-t", self.threads, "-c", 512]
        measure += ["-f", self.text.with_name("their-text.txt"), "--no-ppl"]
        return self.made("imatrix.gguf", lambda path: [*measure, "-o", path])

    def theirs(self, mix):
        quantize = [native_tool("llama-quantize"), "--imatrix", self.imatrix(), self.base()]
        return self.made(f"theirs-{mix}.gguf", lambda path: [*quantize, path, mix, self.threads])

    def ours(self, name, *options):
        """The folder of one `quantize`."""
        quantize = [*GGUFSMITH, "quantize", self.base(), "--threads", self.threads, "--force"]
        return self.made(f"ours-{name}", lambda path: [*quantize, *options, "-o", f"{path}/"])


def taken(*paths):
    return sum(int(Path(f"{path}.seconds").read_text()) for path in paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seen_prose", type=Path)
    parser.add_argument("unseen_prose", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--licences", type=Path, default=Path("/usr/share/common-licenses"))
    parser.add_argument("--model", nargs="+", default=["SmolLM2-1.7B", "Granite"], choices=REPOS)
    parser.add_argument("--way", nargs="+", default=["size"], choices=WAYS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="write a plot of KL against size to this SVG")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    seen, unseen = texts(options.seen_prose, options.unseen_prose, options.licences)
    (options.work / "calibration.txt").write_text(seen)
    (options.work / "their-text.txt").write_text(f"{seen}\n{COMMON_TEXT}")  # which ours adds itself

    print_header("Model", "Their type", "Our way", "Their KL", *unseen, "Mean")
    curves, times = {}, []
    for model in options.model:
        contest, mixes = Contest(model, options.work, options.threads), MIXES[model]
        score = Scorer(contest.repo, unseen, contest.folder, options.threads).divergences
        theirs = list(map(contest.theirs, mixes))
        sized = "--size", ",".join(str(path.stat().st_size) for path in theirs)
        text, typed = ("--calibrate", contest.text), ("-t", ",".join(mixes))
        ways = {
            "size": (*text, *sized),
            "high": (*text, *sized, "--effort", "high"),
            "type": (*text, *typed),
            "imatrix": ("--imatrix", contest.imatrix(), *typed),
            "self": ("--calibrate", "self", *sized),
            "guess": sized,
        }
        sides = {"llama-quantize --imatrix": theirs}
        for way in options.way:
            folder, name = contest.ours(way, *ways[way]), f"`{WAYS[way]}`"
            ours = sides[WAYS[way]] = sorted(folder.glob("*.gguf"), key=lambda f: f.stat().st_size)
            pair = taken(folder), taken(*theirs, *[contest.imatrix()] * (way != "imatrix"))
            times.append((model, name, *pair, f"{pair[0] / pair[1]:.2f}"))
            for mix, our, their in zip(mixes, map(score, ours), map(score, theirs), strict=True):
                ratios = [
                    a / b for a, b in zip([*our, sum(our)], [*their, sum(their)], strict=True)
                ]
                cells = (f"{ratio:.2f}" for ratio in ratios)
                print_row(model, mix, name, f"{statistics.mean(their):.4f}", *cells)
        curves[model] = {
            side: [(file.stat().st_size, statistics.mean(score(file))) for file in files]
            for side, files in sides.items()
        }
    print()
    print_header("Model", "Our way", "Our seconds", "Theirs", "Ratio")
    for row in times:
        print_row(*row)
    if options.chart:
        divergence_chart(curves, options.chart)


if __name__ == "__main__":
    main()
