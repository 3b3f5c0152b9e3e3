"""Shards, against llama-gguf-split and llama.cpp's loader."""

import numpy as np
import pytest

import ggufsmith
from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import convert, quantize
from support import peers
from support.command import attempt, refusal, succeed
from support.edits import same_model
from support.tiny import IDS, tiny


@pytest.fixture
def shards(tmp_path):
    paths = convert(tiny().folder, tmp_path / "m.gguf", type="F32", split_max_size="200kB")
    assert [path.name for path in paths] == [f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    return paths


def test_shards_keep_to_their_size_and_run_in_llama_cpp(shards):
    assert max(path.stat().st_size for path in shards) <= 200_000
    expected = peers.stock_logits(tiny().gguf(), IDS)
    assert np.array_equal(peers.stock_logits(shards[0], IDS), expected)


def test_llama_cpp_merges_them_into_the_same_model(shards, tmp_path):
    peers.run(peers.stock_tool("llama-gguf-split"), "--merge", shards[0], tmp_path / "one.gguf")
    assert same_model(tmp_path / "one.gguf", tiny().gguf())


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_llama_cpps_shards_open_from_any_one(tmp_path, flags):
    tool = peers.stock_tool("llama-gguf-split")
    peers.run(tool, "--split-max-tensors", 8, *flags, tiny().gguf(), tmp_path / "m")
    paths = sorted(tmp_path.iterdir())
    assert len(paths) == 3 + len(flags)
    assert all(same_model(path, tiny().gguf()) for path in paths)


def test_commands_take_any_shard(shards, tmp_path):
    with ggufsmith.load(shards[1]) as split, ggufsmith.load(tiny().gguf()) as whole:
        assert np.array_equal(split.logits(IDS), whole.logits(IDS))
    assert "blk.1.ffn_down.weight" in succeed("inspect", shards[2], "--tensors")
    assert quantize(shards[1], tmp_path, type="Q8_0") == [tmp_path / "m-Q8_0.gguf"]
    assert same_model(tmp_path / "m-Q8_0.gguf", tiny().gguf("Q8_0"))


def test_a_model_within_the_limit_is_one_file(tmp_path):
    size = tiny().gguf().stat().st_size
    assert len(convert(tiny().folder, tmp_path / "a.gguf", type="F32", split_max_size=size)) == 1
    assert (
        len(convert(tiny().folder, tmp_path / "b.gguf", type="F32", split_max_size=size - 1)) == 2
    )


def test_a_tensor_over_the_limit_has_its_own_shard(tmp_path):
    outcome = attempt(
        "convert", tiny().folder, "-o", tmp_path / "m.gguf", "--split-max-size", "100k"
    )
    assert "more than --split-max-size" in outcome.err
    first = min(tmp_path.iterdir())
    assert np.array_equal(peers.stock_logits(first, IDS), peers.stock_logits(tiny().gguf(), IDS))


def test_several_types_each_get_their_shards(tmp_path):
    paths = convert(tiny().folder, tmp_path, type="F32,F16", split_max_size="200kB")
    assert [path.name[:9] for path in paths] == ["llama-F32"] * 3 + ["llama-F16"] * 2
    assert same_model(paths[-1], tiny().gguf("F16"))


def test_a_missing_shard_is_named(shards):
    shards[2].unlink()
    assert "m-00003-of-00003.gguf is missing" in refusal("inspect", shards[1])


def test_a_renamed_shard_is_explained(shards, tmp_path):
    assert "NAME-00001-of-00003.gguf" in refusal("inspect", shards[0].rename(tmp_path / "m.gguf"))


def test_a_shard_in_anothers_place_is_refused(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    assert "does not fit the other shards" in refusal("inspect", shards[0])


def test_shards_joined_with_cat_are_recognised(shards, tmp_path):
    (tmp_path / "joined.gguf").write_bytes(b"".join(path.read_bytes() for path in shards))
    assert "shards are not joined" in refusal("inspect", tmp_path / "joined.gguf")


@pytest.mark.parametrize(
    "names", [("gguf.part1of2", "gguf.part2of2"), ("gguf-split-a", "gguf-split-b")]
)
def test_byte_parts_that_were_not_joined_are_recognised(tmp_path, names):
    whole = tiny().gguf().read_bytes()
    for name, part in zip(names, (whole[:99_999], whole[99_999:]), strict=True):
        (tmp_path / f"m.{name}").write_bytes(part)
        assert "cat PART" in refusal("inspect", tmp_path / f"m.{name}")


def test_no_shard_is_overwritten_unasked_or_as_its_own_input(shards, tmp_path):
    shards[0].unlink()
    arguments = "-t", "F32", "-o", tmp_path / "m.gguf", "--split-max-size", "200kB"
    assert (
        "m-00002-of-00003.gguf: already exists" in attempt("convert", tiny().folder, *arguments).err
    )
    succeed("convert", tiny().folder, *arguments, "--force")
    assert "this is an input" in refusal("quantize", shards[2], *arguments, "--force")
    assert len(read_gguf(shards[0]).tensors) == 21
