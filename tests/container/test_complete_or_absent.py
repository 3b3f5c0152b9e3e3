"""Whatever stops a conversion, at whichever write, no file under a final name is partial."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ggufsmith import outputs
from ggufsmith.container import writer
from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import quantize
from ggufsmith.errors import Error
from ggufsmith.quantities import byte_count
from support.command import attempt, refusal
from support.edits import same_model
from support.tiny import tiny

WRITES = ("ftruncate", "pwrite", "link", "replace")
# Forks once for each write, and kills the child there. Each run has a folder of its own.
KILLER = f"""
import itertools, os, shutil, signal, sys
from ggufsmith.convert import quantize

model, earlier, home = sys.argv[1:]
for fatal in itertools.count():
    shutil.copytree(earlier, f"{{home}}/{{fatal}}")
    if os.fork() == 0:
        calls = itertools.count()
        for name in {WRITES}:
            def write(*arguments, real=getattr(os, name), **options):
                if next(calls) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **options)
            setattr(os, name, write)
        options = dict(type="F16", split_max_size="200kB", force=True, threads=1)
        quantize(model, f"{{home}}/{{fatal}}/m.gguf", **options)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@pytest.fixture(params=["nameless", "named"])
def temporaries(request, monkeypatch):
    if request.param == "named":  # as on macOS and NFS
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


@pytest.mark.parametrize(
    "fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr
)
def test_a_fault_at_any_write_keeps_the_old_file(tmp_path, monkeypatch, temporaries, fault):
    model, path = tiny().gguf(), tmp_path / "m.gguf"
    path.write_bytes(b"earlier")
    for fatal in itertools.count():
        calls = itertools.count()
        with monkeypatch.context() as patch:
            for name in WRITES:
                real = getattr(os, name)

                def write(*arguments, real=real, calls=calls, fatal=fatal, **options):
                    if next(calls) == fatal:
                        raise fault
                    return real(*arguments, **options)

                patch.setattr(os, name, write)
            try:
                quantize(model, path, type="F16", force=True)
                break
            except (Error, KeyboardInterrupt) as error:
                assert error is fault or f"{path}: cannot write it (No space left)" in str(error)
        assert list(tmp_path.iterdir()) == [path]
        assert path.read_bytes() == b"earlier"
    assert fatal > 21
    assert same_model(path, tiny().gguf("F16"))


def test_a_kill_at_any_write_leaves_a_whole_set_or_none(tmp_path):
    earlier = quantize(
        tiny().gguf(), tmp_path / "earlier" / "m.gguf", type="BF16", split_max_size="200kB"
    )
    assert len(earlier) == 2
    subprocess.run(
        [sys.executable, "-c", KILLER, tiny().gguf(), earlier[0].parent, tmp_path / "runs"],
        check=True,
    )
    outcomes = []
    for folder in sorted((tmp_path / "runs").iterdir(), key=lambda path: int(path.name)):
        if not (first := folder / earlier[0].name).exists():
            outcomes.append("absent")
            continue
        (type,) = {t.type.name for t in read_gguf(first).tensors.values()} - {"F32"}
        assert same_model(first, tiny().gguf(type))
        assert len(list(folder.iterdir())) == 2 or not hasattr(os, "O_TMPFILE")
        outcomes.append(type)
    assert outcomes.count("BF16") > 21
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["BF16", "absent", "F16"]


def test_the_next_write_clears_what_a_kill_left_but_not_a_running_write(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    script = (
        "import os, pathlib, sys; from ggufsmith.outputs import atomic_write\n"
        "vars(os).pop('O_TMPFILE', None)\n"
        "with atomic_write(pathlib.Path(sys.argv[1])) as file:\n"
        "    file.write(b'half'); file.flush(); os.kill(os.getpid(), 9)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "a"]).returncode == -signal.SIGKILL
    )
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    with outputs.atomic_write(tmp_path / "b") as running:
        running.write(b"b")
        running.flush()
        with outputs.atomic_write(tmp_path / "c"):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "c"]


def test_space_and_names_are_checked_together_before_writing(tmp_path, monkeypatch):
    needed = sum(tiny().gguf(type).stat().st_size for type in ("F16", "Q8_0"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1000))
    (tmp_path / "llama-F16.gguf").touch()
    line = attempt("convert", tiny().folder, "-t", "F16,Q8_0", "-o", tmp_path).err.splitlines()[-1]
    assert f"needs {needed:,} bytes and 1,000 are free" in line
    assert "llama-F16.gguf: already exists" in line


def test_a_file_size_limit_is_reported_with_the_path(tmp_path):
    import resource

    model, limits = tiny().gguf(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(Error, match=r"m\.gguf: cannot write it \(File too large\)"):
            quantize(model, tmp_path / "m.gguf", type="F16")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


def test_a_missing_folder_is_made_and_an_impossible_one_named(tmp_path):
    (path,) = quantize(tiny().gguf(), tmp_path / "new" / "er" / "m.gguf", type="F16")
    assert str(path) in refusal("quantize", tiny().gguf(), "-t", "F16", "-o", path / "m.gguf")


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "a pipe" in refusal("quantize", tiny().gguf(), "-t", "F16", "-o", pipe, "--force")
    assert pipe.is_fifo()


def test_the_file_has_ordinary_permissions(tmp_path, temporaries):
    with outputs.atomic_write(tmp_path / ("a" * 255)):
        (tmp_path / "b").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("4.5GB", 4_500_000_000),
        ("50G", 50 * 10**9),
        ("512 MiB", 1 << 29),
        ("4.1m", 4_100_000),
        (7, 7),
    ],
)
def test_sizes(text, count):
    assert byte_count(text, "--size") == count


@pytest.mark.parametrize("text", ["", "0", "-1G", "4,5GB", "nan", "1X"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(Error, match="--size"):
        byte_count(text, "--size")


def test_a_file_that_does_not_read_back_is_not_named(tmp_path, monkeypatch):
    model, pwrite = tiny().gguf(), os.pwrite
    # A disk that says yes, and loses the header.
    monkeypatch.setattr(
        os, "pwrite", lambda fd, data, at: pwrite(fd, data, at) if at else len(data)
    )
    assert "does not read back" in refusal(
        "quantize", model, "-t", "F16", "-o", tmp_path / "m.gguf"
    )
    assert not any(tmp_path.iterdir())


def test_space_is_reserved_only_for_a_file_that_replaces_none(tmp_path, monkeypatch):
    model, path, sizes = tiny().gguf(), tmp_path / "m.gguf", []
    monkeypatch.setattr(writer, "reserve_space", lambda _, size: sizes.append(size))
    for _ in range(2):
        quantize(model, path, type="F16", force=True)
        assert sizes == [path.stat().st_size]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has fallocate")
def test_reserving_allocates_the_blocks_and_keeps_the_bytes(tmp_path):
    with (tmp_path / "a").open("w+b", buffering=0) as file:
        file.write(b"kept")
        file.truncate(1 << 20)
        outputs.reserve_space(file.fileno(), 1 << 20)
        assert os.fstat(file.fileno()).st_blocks * 512 >= 1 << 20
    assert (tmp_path / "a").read_bytes() == b"kept".ljust(1 << 20, b"\0")
