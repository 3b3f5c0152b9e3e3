"""An open file gives the bytes that it had when it was opened, or says that it changed."""

import os

import pytest

from ggufsmith import Error
from ggufsmith.container import SourceFile

OLD, NEW = b"old " * 1000, b"new " * 1000


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights.bin"
    path.write_bytes(OLD)
    os.utime(path, (1e9, 1e9))  # so that a write moves the time, however coarse the clock
    return path


def cut_short_unnoticed(path):
    os.truncate(path, 100)
    os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize(
    "change",
    [lambda path: path.write_bytes(NEW), lambda path: path.write_bytes(b""), cut_short_unnoticed],
    ids=["overwritten", "emptied", "cut short"],
)
def test_a_change_is_refused_by_name(path, change):
    file = SourceFile(path)
    change(path)
    for use in file.check_unchanged, lambda: file.read(0, 8), lambda: file.read(2000, 8):
        with pytest.raises(Error, match=r"weights\.bin: the file changed while it was in use"):
            use()


def test_what_leaves_the_bytes_alone_is_no_change(path):
    file, other = SourceFile(path), path.with_name("other")
    path.chmod(0o400)
    os.link(path, other)
    other.unlink()
    other.write_bytes(NEW)
    other.replace(path)
    path.unlink()
    file.check_unchanged()
    assert file.read(0, len(OLD)).tobytes() == OLD
