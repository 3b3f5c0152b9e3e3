import struct
from contextlib import suppress

import numpy as np
import pytest

from ggufsmith.calibrate.imatrix import check_importance, read_imatrix, write_imatrix
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.container.writer import write_gguf
from ggufsmith.errors import Error
from support import peers
from support.command import attempt, refusal
from support.skeleton import imatrix_file, random_importance, skeleton


def legacy(*entries):
    parts = [struct.pack("<i", len(entries))]
    for name, calls, values in entries:
        parts.append(struct.pack(f"<i{len(name)}sii", len(name), name, calls, len(values)))
        parts.append(np.array(values, "<f4").tobytes())
    return b"".join(parts)


@pytest.mark.parametrize("format", ["gguf", "dat"])
def test_reads_both_formats_as_llama_imatrix_rewrites_ours(format, tmp_path):
    sums = {"blk.0.ffn_up.weight": np.arange(1.0, 9), "blk.1.attn_q.weight": np.full(4, 64.0)}
    write_imatrix(
        tmp_path / "ours.gguf", sums, dict.fromkeys(sums, np.array([2048])), 4, 512, "prose.txt"
    )
    theirs = tmp_path / f"theirs.{format}"
    peers.run(
        peers.stock_tool("llama-imatrix"),
        *("-m", "unused", "--in-file", tmp_path / "ours.gguf", "-o", theirs),
        *("--output-format", format),
    )
    assert (theirs.read_bytes()[:4] == b"GGUF") == (format == "gguf")
    for path in (tmp_path / "ours.gguf", theirs):
        importance = read_imatrix(path)
        assert importance.keys() == sums.keys()
        for name, values in sums.items():
            np.testing.assert_allclose(importance[name], values / 2048, rtol=1e-6)


def test_each_expert_has_its_own_count(tmp_path):
    tensors = [
        Tensor.of("w.in_sum2", np.array([[2, 4], [0, 0], [8, 4]])),
        Tensor.of("w.counts", np.array([[2], [0], [4]])),
    ]
    write_gguf(tmp_path / "i.gguf", Weights("", {}, {t.name: t for t in tensors}))
    assert read_imatrix(tmp_path / "i.gguf")["w"].tolist() == [1, 2, 0, 0, 2, 1]


def test_damaged_files_give_an_error_and_nothing_else(tmp_path):
    path = imatrix_file(tmp_path / "i", {"w": np.ones(8)})
    whole = legacy((b"a", 2, [2, 4]), (b"b", 1, [3]))
    for data in (path.read_bytes(), whole):
        for at in range(len(data)):
            path.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
            with suppress(Error):
                assert all(np.isfinite(v).all() for v in read_imatrix(path).values())
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(Error, match="ggufsmith calibrate" if length else "is empty"):
            read_imatrix(path)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_refuses_values_that_are_no_mean_squares(bad, tmp_path):
    (tmp_path / "i").write_bytes(legacy((b"w", 1, [1, bad])))
    with pytest.raises(Error, match="w has a negative, infinite or NaN"):
        read_imatrix(tmp_path / "i")


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_is_refused_without_a_word_from_numpy(tmp_path):
    path = imatrix_file(tmp_path / "i", {"w": np.full(8, 3.0)})
    stored = read_gguf(path).tensors["w.in_sum2"].read(0, 1)[0, :4].tobytes()
    path.write_bytes(path.read_bytes().replace(stored, b"\x01\x00\x80\x7f", 1))
    with pytest.raises(Error, match="NaN"):
        read_imatrix(path)


def test_checks_coverage_and_shapes(tmp_path, caplog):
    weights = skeleton(tmp_path / "model.gguf")
    with pytest.raises(Error, match="no importance matrix"):
        read_imatrix(tmp_path / "model.gguf")
    importance = random_importance(weights)
    check_importance(importance, weights, "i", complete=True)
    assert not caplog.text

    with pytest.raises(Error, match=r"attn_q.weight has 128 inputs here, but 256"):
        check_importance(importance | {"blk.0.attn_q.weight": np.ones(128)}, weights, "i")
    with pytest.raises(Error, match="names no tensor"):
        check_importance({"w": np.ones(4)}, weights, "i")

    importance["blk.7.ffn_up.weight"] = importance.pop("blk.1.ffn_up.weight")
    importance["blk.0.attn_v.weight"][:] = 0
    check_importance(importance, weights, "i")
    assert "has no blk.7.ffn_up.weight" in caplog.text
    assert "nothing for blk.0.attn_v.weight, blk.1.ffn_up.weight" in caplog.text
    with pytest.raises(Error, match=r"nothing for blk.0.attn_v.weight"):
        check_importance(importance, weights, "i", complete=True)


def test_gaps_are_told_before_anything_is_written(tmp_path):
    importance = random_importance(skeleton(model := tmp_path / "model.gguf"))
    del importance["blk.1.ffn_up.weight"]
    importance["blk.0.ffn_down.weight"][256:] = 0
    options = "--imatrix", imatrix_file(tmp_path / "i", importance), "-o", tmp_path / "q.gguf"
    assert "choose Q2_K or larger" in refusal("quantize", model, "-t", "Q2_K_S", *options)
    assert not (tmp_path / "q.gguf").exists()
    said = attempt("quantize", model, "-t", "Q2_K", *options).err
    assert "never reached whole blocks of the inputs of blk.0.ffn_down.weight," in said
