"""Who decodes verify's reference. tests/checkpoint/packed holds each format's values."""

import ast
import sys
from pathlib import Path

import compressed_tensors
import numpy as np
import pytest
import torch

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.safetensors import read_safetensors
from ggufsmith.evaluate.verify import unpacking
from ggufsmith.evaluate.verify.unpacking import library_matrices
from ggufsmith.quant.codec import floats
from support.edits import save_state

LEVELS = torch.arange(-12, 12, dtype=torch.int8).reshape(3, 8)


@pytest.fixture
def stored(tmp_path):
    state = {"norm.weight": torch.ones(8)}
    for layer in range(4):
        state[f"layers.{layer}.weight"] = LEVELS
        state[f"layers.{layer}.weight_scale"] = torch.full((3, 1), 0.1 + layer).bfloat16()
    save_state(state, tmp_path / "model.safetensors")
    return read_safetensors(tmp_path / "model.safetensors")


def config(**weights):
    scheme = {"targets": ["Linear"], "weights": {"strategy": "channel", **weights}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    return Config("", {"quantization_config": settings | {"config_groups": {"a": scheme}}})


def test_the_library_decodes_lazily_in_float32_and_is_named(stored, monkeypatch):
    calls, decode = [], unpacking._compressed_tensors
    monkeypatch.setattr(
        unpacking, "_compressed_tensors", lambda *given: calls.append(given[0]) or decode(*given)
    )
    matrices, phrase = library_matrices(stored, config())
    assert phrase == f"decoded by compressed-tensors {compressed_tensors.__version__}"
    assert sorted(matrices) == [f"layers.{layer}.weight" for layer in range(4)]
    assert len(calls) == 1
    rows = [floats(matrices["layers.2.weight"], row, row + 1)[0] for row in range(3)]
    np.testing.assert_array_equal(rows, LEVELS * torch.tensor(2.1).bfloat16().float())
    assert calls[1:] == ["layers.2"]


def test_plain_weights_need_no_library(stored):
    assert library_matrices({"norm.weight": stored["norm.weight"]}, config()) == ({}, "")


def test_a_library_that_is_not_installed(stored, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    phrase = "decoded by ggufsmith, since compressed-tensors is not installed"
    assert library_matrices(stored, config()) == ({}, phrase)


def test_a_library_that_refuses_the_checkpoint(stored):
    matrices, phrase = library_matrices(stored, config(actorder="group"))
    assert not matrices
    assert phrase.startswith("decoded by ggufsmith, since compressed-tensors")
    assert "cannot read layers." in phrase


@pytest.mark.parametrize(("rows", "trusted"), [(1, True), (2, False)])
def test_an_old_library_gets_no_ragged_blocks(tmp_path, monkeypatch, rows, trusted):
    """Of three rows in blocks of two, it would make blocks of one."""
    state = {"a.weight": LEVELS, "a.weight_scale": torch.ones(-(-3 // rows), 1)}
    save_state(state, path := tmp_path / "model.safetensors")
    monkeypatch.setattr(unpacking, "_version", lambda _: "0.18.0")
    blocks = config(strategy="block", block_structure=[rows, LEVELS.shape[1]])
    matrices, phrase = library_matrices(read_safetensors(path), blocks)
    assert (bool(matrices), "before 0.19" not in phrase) == (trusted, trusted)


def test_a_type_that_torch_lacks(tmp_path, monkeypatch):
    state = {"a.weight": LEVELS.to(torch.float8_e5m2), "a.weight_scale": torch.ones(1)}
    save_state(state, path := tmp_path / "model.safetensors")
    monkeypatch.delattr(torch, "float8_e5m2")
    matrices, phrase = library_matrices(read_safetensors(path), Config("", {}))
    assert not matrices
    assert phrase.startswith("decoded by ggufsmith, since torch")


def test_it_imports_none_of_the_converters_decoding():
    nodes = ast.walk(ast.parse(Path(unpacking.__file__).read_text()))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "ggufsmith" in line and "packed" in line]
