"""The outside truth: real checkpoints and llama.cpp. `scripts/get-peers` fetches the latter."""

import os
import shutil
import subprocess
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ggufsmith.checkpoint.hub import locate
from ggufsmith.errors import Error

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-160m"

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("GGUFSMITH_PEERS") or _CACHE / "ggufsmith-peers")


def missing(reason):
    """Skip for want of an outside part; in CI, which installs them all, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def folder(name):
    if not (FOLDER / name).exists():
        missing(f"needs `scripts/get-peers {name}`")
    return FOLDER / name


def source():
    return folder("source")


def stock_tool(name):
    return folder("stock") / "bin" / name


@cache
def checkpoint(repo):
    try:
        return locate(repo)
    except Error as error:
        missing(str(error))


def run(*command, **options):
    """Run a program that must succeed, and return its standard output as text."""
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def stock_logits(model, ids, step=512, build="stock", lora=None):
    """[len(ids), vocabulary]. From 32 tokens a step, conda's build multiplies in float32 with BLAS.
    The build "llama" is the newer version, and only for tiny models."""
    with tempfile.NamedTemporaryFile() as logits:
        variables = os.environ | ({"STOCK_LORA": str(lora)} if lora else {})
        run(_program("logits", build), model, logits.name, step, *ids, env=variables)
        return np.fromfile(logits.name, np.float32).reshape(len(ids), -1)


def stock_vectors(model, texts):
    """[len(texts), width], of texts that stock tokenizes itself."""
    with tempfile.NamedTemporaryFile() as vectors:
        run(_program("vectors", "stock"), model, vectors.name, *texts)
        return np.fromfile(vectors.name, np.float32).reshape(len(texts), -1)


@cache
def _program(name, build):
    code = Path(__file__).with_name(f"stock_{name}.c")
    program = FOLDER / f"{build}_{name}_{zlib.crc32(code.read_bytes()):08x}"  # checkouts share it
    roots = [folder(build)] if build == "stock" else [source(), source() / "ggml"]
    lib = folder(build) / ("lib" if build == "stock" else "bin")
    if not program.exists():
        if not shutil.which("cc"):
            missing("needs a C compiler")
        built, includes = f"{program}.{os.getpid()}", (f"-I{root}/include" for root in roots)
        run("cc", code, "-o", built, *includes, f"-L{lib}", f"-Wl,-rpath,{lib}", "-lllama")
        Path(built).replace(program)
    return program
