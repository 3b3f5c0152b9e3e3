"""`calibrate`, against llama-imatrix and llama-quantize."""

import numpy as np
import pytest

from ggufsmith.calibrate import importance
from ggufsmith.calibrate.imatrix import read_imatrix
from ggufsmith.container.reader import read_gguf
from ggufsmith.runtime import layerwise
from support import peers
from support.command import refusal, succeed
from support.tiny import PROSE, tiny


@pytest.fixture
def ours(tmp_path):
    path = tmp_path / "ours.gguf"
    succeed("calibrate", tiny().folder, "--text", PROSE, "-o", path, "--context", 64)
    return path


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35moe", "gemma4"])
def test_measures_what_llama_imatrix_does(name, tmp_path):
    model = tiny(name, tie_word_embeddings=False)  # it measures no tied head
    ours, path = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    succeed("calibrate", model.folder, "--text", PROSE, "-o", ours, "--context", 64)
    options = ("-c", 64, "-b", 64, "-t", 1, "--process-output")
    peers.run(
        peers.stock_tool("llama-imatrix"), "-m", model.gguf(), "-f", PROSE, "-o", path, *options
    )
    measured, expected = read_imatrix(ours), read_imatrix(path)
    assert measured.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(measured[name], values, rtol=5e-3, err_msg=name)


def test_llama_quantize_uses_it(ours, tmp_path):
    def quantized(name, *options):
        path = tmp_path / name
        peers.run(peers.stock_tool("llama-quantize"), *options, tiny().gguf(), path, "Q4_0", 1)
        return read_gguf(path)

    plain, guided = quantized("plain.gguf"), quantized("guided.gguf", "--imatrix", ours)
    assert guided.metadata["quantize.imatrix.entries_count"] == 15
    name = "blk.1.ffn_up.weight"
    assert (plain.tensors[name].stored() != guided.tensors[name].stored()).any()


def test_a_long_text_is_summed_over_all_its_parts(ours, tmp_path, monkeypatch):
    monkeypatch.setattr(layerwise, "HELD_TOKENS", 3 * 64)
    importance.calibrate(tiny().folder, PROSE, tmp_path / "parts.gguf", context=64)
    whole = read_imatrix(ours)
    for name, values in read_imatrix(tmp_path / "parts.gguf").items():
        np.testing.assert_allclose(values, whole[name], rtol=1e-3)


def test_overwrites_nothing(ours):
    model = tiny().gguf()
    assert "already exists" in refusal("calibrate", model, "--text", PROSE, "-o", ours)
    assert "is an input" in refusal("calibrate", model, "--text", PROSE, "-o", model, "--force")
