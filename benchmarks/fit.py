"""The peak memory of files that `--fit` made, each with one sequence that fills its context.

    python benchmarks/fit.py SCRATCH [NAME ...]

Ours is the resident memory of `ggufsmith chat` and its template's process. llama.cpp's is that of
llama-batched-bench, with the file read and not mapped, since it would count repacked weights twice.
"""

import argparse
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

import ggufsmith
from common import GGUFSMITH, native_tool, print_header, print_row
from ggufsmith.convert import convert
from ggufsmith.quantities import byte_count, human_bytes
from models import checkpoint
from shapes import CONFIGS

CASES = [  # the model, --fit, --context and --cache-type
    ("smollm2", "350MB", 4096, "f16"),
    ("gpt2", "300MB", 1024, "f16"),
    ("smollm2-1.7b", "2GB", 4096, "f16"),
    ("smollm2-1.7b", "2GB", 6000, "q8_0"),
    ("granite", "1.5GB", 8192, "f16"),
    ("qwen3.5-0.8b", "1GB", 4096, "f16"),
    ("gemma4-e2b", "3GB", 4096, "f16"),
]
PROSE = Path(__file__).parents[1] / "fixtures" / "prose.txt"
ANSWER = 64  # tokens, of which the chat template takes some


def peak(*command, text=""):
    """Bytes: each process's own high-water mark, summed."""
    marks = {}
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+") as log:
        given.write(text)
        given.seek(0)
        child = psutil.Popen(list(map(str, command)), stdin=given, stdout=log, stderr=log)
        while child.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for pid in child.pid, *(each.pid for each in child.children()):
                    status = Path(f"/proc/{pid}/status").read_text()
                    marks[pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.02)
        if child.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-2000:])
    return sum(marks.values())


def ours(path, context, cache_type):
    tokenizer = ggufsmith.load_tokenizer(path)
    words = islice(cycle(PROSE.read_text().split()), context)
    text = tokenizer.decode(tokenizer.encode(" ".join(words))[: context - 2 * ANSWER], True)
    command = ["chat", path] if tokenizer.has_chat_template else ["run", path, "-"]
    options = "--context", context, "--cache-type", cache_type, "-n", 2 * ANSWER
    return peak(*GGUFSMITH, *command, *options, text=text)


def theirs(path, context, cache_type):
    work = "-c", context, "-npp", context - ANSWER, "-ntg", ANSWER, "-npl", 1
    options = "-ctk", cache_type, "-ctv", cache_type, "--load-mode", "none"
    return peak(native_tool("llama-batched-bench"), "-m", path, *work, *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    print_header("Model", "`--fit`", "Context", "Cache", "File", "Our peak", "llama.cpp's")
    for name, budget, context, cache_type in CASES:
        if arguments.names and name not in arguments.names:
            continue
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            source = checkpoint(name, CONFIGS.get(name))
            (path,) = convert(source, folder, fit=budget, context=context, cache_type=cache_type)
            peaks = [run(path, context, cache_type) for run in (ours, theirs)]
            shares = [f"{each / byte_count(budget, name):.0%}" for each in peaks]
            size = human_bytes(path.stat().st_size)
            print_row(name, budget, f"{context:,}", cache_type, size, *shares)


if __name__ == "__main__":
    main()
