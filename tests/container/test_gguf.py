"""The reader and the writer, against the gguf package and against damage."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from ggufsmith.container import reader
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.types import F32
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.container.writer import FileLayout, create_gguf, write_gguf
from ggufsmith.errors import Error
from support.command import refusal, succeed

KINDS = gguf.GGUFValueType
NUMBERS = {
    KINDS.UINT8: np.uint8(200),
    KINDS.INT8: np.int8(-100),
    KINDS.UINT16: np.uint16(60000),
    KINDS.INT16: np.int16(-30000),
    KINDS.UINT32: np.uint32(1 << 31),
    KINDS.INT32: np.int32(-(1 << 31)),
    KINDS.UINT64: np.uint64(1 << 63),
    KINDS.INT64: np.int64(-(1 << 62)),
    KINDS.FLOAT32: np.float32(1e-5),
    KINDS.FLOAT64: np.float64(1e-300),
    KINDS.BOOL: np.True_,
}
TEXTS = ["", "é▁\n", "a" * 1_200_000, "after the first read"]
VALUES = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)


@pytest.fixture(params=[32, 256], ids=["default alignment", "alignment 256"])
def theirs(request, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    if request.param != 32:
        writer.add_custom_alignment(request.param)
    for kind, number in NUMBERS.items():
        writer.add_key_value(kind.name, number.item(), kind)
        writer.add_key_value(f"{kind.name}S", [number.item()] * 3, KINDS.ARRAY, kind)
    writer.add_array("texts", TEXTS)
    writer.add_tensor("vector", VALUES[0, 0, :5])
    for name in ("F16", "BF16", "Q8_0", "TQ2_0"):
        type, values = gguf.GGMLQuantizationType[name], np.tile(VALUES, 4)
        writer.add_tensor(name, gguf.quantize(values, type), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "theirs.gguf"


@pytest.fixture
def small(tmp_path):
    metadata = {"general.architecture": "llama", "words": ["a", "bc"], "ids": np.arange(3)}
    tensors = {name: Tensor.of(name, VALUES[0, :2, :8]) for name in ("first", "other")}
    write_gguf(tmp_path / "small.gguf", Weights("", metadata, tensors))
    return tmp_path / "small.gguf"


def test_we_read_what_the_gguf_package_wrote(theirs):
    weights = read_gguf(theirs)
    for kind, number in NUMBERS.items():
        one, several = (np.asarray(weights.metadata[kind.name + s]) for s in ("", "S"))
        assert (one.dtype, several.dtype) == (number.dtype, number.dtype)
        assert [one.item(), *several] == [number] * 4
    assert weights.metadata["texts"] == TEXTS
    for expected in gguf.GGUFReader(theirs).tensors:
        tensor = weights.tensors[expected.name]
        assert (tensor.type.name, tensor.shape[::-1]) == (
            expected.tensor_type.name,
            (*expected.shape,),
        )
        assert tensor.stored().tobytes() == tensor.read(0, tensor.rows).tobytes()
        assert tensor.stored().tobytes() == expected.data.tobytes()


def test_we_write_the_bytes_that_the_gguf_package_writes(theirs, tmp_path):
    write_gguf(tmp_path / "ours.gguf", read_gguf(theirs))
    assert (tmp_path / "ours.gguf").read_bytes() == theirs.read_bytes()


def test_tokens_that_are_not_utf8_pass_through(tmp_path):
    weights = Weights("", {"tokens": [b"\xff\xc3".decode(errors="surrogateescape")]}, {})
    write_gguf(tmp_path / "a.gguf", weights)
    assert b"\xff\xc3" in (tmp_path / "a.gguf").read_bytes()
    assert read_gguf(tmp_path / "a.gguf").metadata == weights.metadata


def test_version_1_has_32_bit_counts(tmp_path):
    header = (
        b"GGUF"
        + struct.pack("<III", 1, 1, 1)
        + struct.pack("<I1sIIII2s", 1, b"k", 9, 8, 1, 2, b"hi")
    )
    header += struct.pack("<I1sIIIIQ", 1, b"t", 2, 4, 2, 0, 0)
    (tmp_path / "v1.gguf").write_bytes(header + bytes(-len(header) % 32) + VALUES.tobytes()[:32])
    weights = read_gguf(tmp_path / "v1.gguf")
    assert weights.metadata == {"k": ["hi"]}
    assert weights.tensors["t"].shape == (2, 4)
    assert weights.tensors["t"].stored().tobytes() == VALUES.tobytes()[:32]


def test_a_file_cut_at_any_byte_is_refused(small):
    whole = small.read_bytes()
    for length in range(len(whole)):
        small.write_bytes(whole[:length])
        with pytest.raises(Error, match=r"small\.gguf"):
            read_gguf(small)


def test_a_huge_number_anywhere_costs_little_memory(small):
    """The file is long, so that its size alone bounds nothing."""
    whole, refused = small.read_bytes(), 0
    tracemalloc.start()
    for at in range(4, whole.index(b"other") + 40):
        for number in ((1 << 64) - 1, 1 << 40, 1 << 28):
            with small.open("wb") as file:
                file.write(whole[:at] + struct.pack("<Q", number) + whole[at + 8 :])
                file.truncate(1 << 20)
            try:
                read_gguf(small)
            except Error:
                refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 400
    assert peak < 20 << 20


@pytest.mark.parametrize(
    ("after_preamble", "cause"),
    [
        (struct.pack("<QQ", 0, reader.MOST_ENTRIES + 1), "65,537 keys or tensors"),
        (struct.pack("<QQQ", 0, 1, reader.MOST_NAME_BYTES + 1), "a string of 1,025 bytes"),
        (struct.pack("<QQQ1sIQ", 0, 1, 1, b"k", 8, 1 << 26), "a string of 67,108,864 bytes"),
        (struct.pack("<QQQ1sIIQ", 0, 1, 1, b"k", 9, 8, 1 << 23), "8,388,608 strings"),
        (struct.pack("<QQQ1sIIQ", 0, 1, 1, b"k", 9, 0, 1 << 27), "header is longer than"),
        (struct.pack("<QQQ1sIIQ", 0, 1, 1, b"k", 9, 9, 1), "nested array"),
        (struct.pack("<QQQ17sII", 0, 1, 17, b"general.alignment", 4, 1 << 30), "alignment"),
        (struct.pack("<QQQ1sI", 1, 0, 1, b"t", 5), "5 dimensions"),
        (struct.pack("<QQQ1sIQQIQ", 1, 0, 1, b"t", 2, 1 << 62, 4, 0, 0), "cut short"),
        (struct.pack("<QQQ1sIQIQ", 1, 0, 1, b"t", 1, 33, 8, 0), "not whole Q8_0 blocks"),
        (struct.pack("<QQQ1sIQIQ", 1, 0, 1, b"t", 1, 32, 99, 0), "unknown tensor type 99"),
        (struct.pack("<QQQ1sIQIQ", 1, 0, 1, b"t", 1, 32, 0, 4), "not aligned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_named(tmp_path, after_preamble, cause):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + after_preamble)
        file.truncate(1 << 30)
    with pytest.raises(Error, match=cause):
        read_gguf(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("content", "way_out"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4081004224\n",
            "4081004224 bytes",
        ),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"", "empty or blank"),
        (bytes(4096), "empty or blank"),
        (b"tjgg\3\0\0\0", "ggufsmith upgrade"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"PK\3\4", "not a GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_stands_in_for_a_gguf_is_recognised(tmp_path, content, way_out):
    (tmp_path / "x.gguf").write_bytes(content)
    assert way_out in refusal("inspect", tmp_path / "x.gguf")


def test_an_unfinished_aria2_download_is_refused(small):
    small.with_name("small.gguf.aria2").touch()
    assert "resume the download" in refusal("inspect", small)


def test_escape_codes_do_not_reach_the_terminal(tmp_path):
    text = "\x1b]0;title\x07\x9b2J\u202e"
    metadata = {"general.architecture": text, text: [text], "general.name": text}
    path = tmp_path / "a.gguf"
    write_gguf(path, Weights("", metadata, {text: Tensor.of(text, VALUES)}))
    shown = succeed("inspect", path, "--keys", "--tensors") + succeed("inspect", path, "--json")
    shown += refusal("run", path, "a")
    assert "title" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_file_with_rows_left_out_gets_no_name(tmp_path):
    tensor = Tensor.of("t", VALUES)
    layout = FileLayout({}, [(tensor, F32)])
    with pytest.raises(RuntimeError), create_gguf(tmp_path / "a.gguf", layout) as writer:
        writer.write_rows("t", 0, tensor.read(0, 5))
    assert not any(tmp_path.iterdir())
