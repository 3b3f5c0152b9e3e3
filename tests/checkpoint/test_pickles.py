"""pytorch_model.bin, as torch.save wrote it then and writes it now."""

import json
import os
import sys
import zipfile

import numpy as np
import pytest
import torch

from ggufsmith.checkpoint.elements import numbers
from ggufsmith.checkpoint.pickles import read_pickled
from ggufsmith.errors import Error
from support.command import refusal
from support.edits import converted, load_state, same_model, without_weights
from support.tiny import tiny

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old"])


def save(content, path, zipped):
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


@FORMATS
def test_every_kind_of_view_has_its_values(tmp_path, zipped):
    flat = torch.randn(200, generator=torch.Generator().manual_seed(0))
    matrix = flat[:48].reshape(6, 8)
    saved = {
        "plain": torch.arange(12.0).reshape(3, 4),
        "shared": matrix,
        "shared again": matrix,
        "later in the same storage": flat[100:160].reshape(5, 12),
        "transposed": matrix.T,
        "columns": matrix[1:, 2:5],
        "repeated": flat[:4].expand(3, 4),
        "bf16": matrix.bfloat16().T,
        "f16": torch.nn.Parameter(matrix.half()),
        "mask": torch.ones(1, 1, 4, 4).tril().bool(),
        "scalar": torch.tensor(-1e4),
        "ids": torch.arange(5),
        "in an untyped storage": torch.arange(6).to(torch.uint16),
    }
    tensors = read_pickled(
        save(saved | {"note": "0", "none": torch.zeros(0)}, tmp_path / "a.bin", zipped)
    )
    assert tensors.pop("none").shape == (0,)
    assert tensors.keys() == saved.keys()
    for name, tensor in tensors.items():
        expected = saved[name].detach().double().numpy().reshape(tensor.rows, tensor.width)
        assert np.array_equal(numbers(tensor), expected), name
        assert np.array_equal(numbers(tensor, tensor.rows - 1, tensor.rows), expected[-1:]), name


@FORMATS
@pytest.mark.parametrize("shards", [1, 3])
def test_pickles_convert_like_safetensors(tmp_path, zipped, shards):
    folder, state = without_weights(tiny(), tmp_path / "llama"), load_state(tiny().folder)
    names = [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)]
    if shards == 1:
        names = ["pytorch_model.bin"]
    homes = {name: names[index % shards] for index, name in enumerate(state)}
    for file in names:
        save({name: state[name] for name in state if homes[name] == file}, folder / file, zipped)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert same_model(converted(folder), tiny().gguf())


def test_a_training_scripts_envelope_is_opened(tmp_path):
    path = save({"epoch": 3, "state_dict": {"w": torch.ones(2)}}, tmp_path / "a.bin", True)
    assert list(read_pickled(path)) == ["w"]


@FORMATS
def test_code_in_a_pickle_does_not_run(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(Error, match="only by running its code"):
        read_pickled(save({"w": MakesFolder()}, tmp_path / "a.bin", zipped))
    assert not (tmp_path / "ran").exists()


@FORMATS
def test_a_file_cut_anywhere_is_refused(tmp_path, zipped):
    path = save({"a": torch.ones(3, 8), "b": torch.ones(4, 8).T}, tmp_path / "a.bin", zipped)
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(Error, match=r"a\.bin"):
            read_pickled(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_was_zipped_again_is_never_misread(tmp_path, method):
    saved = {name: torch.full((3, 5), float(value)) for value, name in enumerate("abc")}
    with (
        zipfile.ZipFile(save(saved, tmp_path / "a.bin", True)) as old,
        zipfile.ZipFile(tmp_path / "b.bin", "w", method) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    if method == zipfile.ZIP_DEFLATED:
        with pytest.raises(Error, match="zipped again"):
            read_pickled(tmp_path / "b.bin")
    else:
        read = read_pickled(tmp_path / "b.bin")
        assert all(np.array_equal(numbers(read[name]), saved[name]) for name in saved)


@FORMATS
@pytest.mark.parametrize(
    ("said", "cause"),
    [(b"K\x4d", "size is not the one announced"), (b"K\x0b", "runs past its storage")],
    ids=["the storage's count", "the tensor's width"],
)
def test_a_size_that_is_untrue_is_refused(tmp_path, zipped, said, cause):
    path = save({"a": torch.ones(7, 11), "b": torch.ones(64)}, tmp_path / "a.bin", zipped)
    path.write_bytes(path.read_bytes().replace(said, b"K\x50", 1))
    with pytest.raises(Error, match=cause):
        read_pickled(path)


def test_without_torch_the_extra_is_named(tmp_path, monkeypatch):
    folder = without_weights(tiny(), tmp_path / "llama")
    save(load_state(tiny().folder), folder / "pytorch_model.bin", True)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[torch]'" in refusal("convert", folder, "-o", tmp_path / "out.gguf")
