"""An input that changes while it is in use gives the right result or a clear error."""

import os
import shutil
import threading

import pytest

import ggufsmith
from ggufsmith import Error
from ggufsmith.convert import convert, upgrade
from ggufsmith.evaluate.perplexity import perplexity
from ggufsmith.runtime.backends import Placement
from support.edits import same_model, without_weights
from support.tiny import IDS, PROSE, tiny


def save_over(path):
    data = path.read_bytes()
    path.write_bytes(data[:-4] + b"    ")


def save_and_rename(path):
    shutil.copy(path, new := path.with_name("new"))
    save_over(new)
    new.replace(path)


def cut_short(path):
    os.truncate(path, 100)


def once(change, *arguments):
    """A progress callback that makes the change when the work is under way."""
    made = []
    return lambda phase, done, total: made or (done and made.append(change(*arguments)))


@pytest.fixture
def sharded(tmp_path):
    folder = without_weights(tiny(), tmp_path / "source")
    tiny().model.save_pretrained(folder, max_shard_size="300KB")
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))  # so that a write moves the time, however coarse the clock
    return folder


@pytest.mark.parametrize("change", [save_over, save_and_rename, cut_short])
@pytest.mark.parametrize("name", ["model-00001*", "model-00002*", "config.json", "tokenizer.json"])
def test_a_checkpoint_that_is_saved_over_gives_no_file(tmp_path, sharded, name, change):
    (path,) = sharded.glob(name)
    with pytest.raises(Error, match=rf"{path.name}: .*changed while"):
        convert(sharded, tmp_path / "out", type="Q8_0,Q4_0", threads=1, progress=once(change, path))
    assert not list(tmp_path.glob("out/*"))


def test_a_checkpoint_that_is_deleted_meanwhile_still_converts(tmp_path, sharded):
    (path,) = convert(sharded, tmp_path / "m.gguf", progress=once(shutil.rmtree, sharded))
    assert same_model(path, tiny().gguf())


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model.gguf"
    shutil.copy(tiny().gguf(), path)
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("backend", ["cpu", "numpy", "ggml"])
@pytest.mark.parametrize("change", [save_over, cut_short])
def test_a_loaded_file_that_is_written_to_is_an_error(file, backend, change):
    with ggufsmith.load(file, backend=backend, threads=1) as model:
        model.logits(IDS)
        change(file)
        with pytest.raises(Error, match=r"model\.gguf: the file changed while it was in use"):
            model.logits(IDS)


@pytest.mark.parametrize("backend", ["cpu", "numpy", "ggml"])
def test_a_loaded_file_may_be_replaced_by_renaming(file, backend):
    with ggufsmith.load(file, backend=backend, threads=1) as model:
        before = model.logits(IDS)
        convert(tiny("gemma2").folder, file, force=True)
        assert (model.logits(IDS) == before).all()


def test_perplexity_notices_too(file):
    with pytest.raises(Error, match="changed while"):
        perplexity(file, PROSE, None, 32, 3, Placement("numpy"), once(save_over, file))


@pytest.mark.parametrize("change", [save_over, cut_short])
def test_and_so_does_its_base(file, change):
    once_only = once(change, file)

    def progress(phase, *counts):
        if phase == "Scoring":
            once_only(phase, *counts)

    with pytest.raises(Error, match="changed while"):
        perplexity(tiny().gguf(), PROSE, file, 32, 3, Placement("ggml", 1), progress)


def test_a_named_pipe_has_not_changed_by_being_written(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    os.utime(pipe, (1e9, 1e9))
    threading.Thread(target=pipe.write_text, args=["{{ messages }}"], daemon=True).start()
    assert upgrade(tiny().gguf(), tmp_path / "new.gguf", chat_template=pipe)
