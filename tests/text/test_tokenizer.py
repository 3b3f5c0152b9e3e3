"""Decoding, streaming, other people's files, and keys that cannot be trusted."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufsmith.checkpoint.tokenizer.check import PROBE_TEXTS
from ggufsmith.container.reader import read_gguf
from ggufsmith.errors import Error
from ggufsmith.text import keys
from ggufsmith.text.tokenizer import Tokenizer
from support.tokenizer_folders import Folder, published, standard_keys, tokenizer_of


@pytest.fixture(scope="module", params=["llama", "gemma", "opt"])
def metadata(request, tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("tokenizer"), request.param).keys()


@pytest.fixture(scope="module")
def tokenizer(metadata):
    return tokenizer_of(metadata)


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")), cut=st.integers(0, 30))
def test_a_stream_continues_its_context_in_whole_characters(tokenizer, text, cut):
    text = f"a{text} 🙂 b"
    ids = tokenizer.encode(text, parse_special=False)
    first, second = tokenizer.decoder(), tokenizer.decoder(ids[:cut])
    pieces = [*map(first.push, ids[:cut]), *map(second.push, ids[cut:]), second.flush()]
    assert "".join(pieces) == tokenizer.decode(ids, skip_special=True) == text


def test_a_stream_that_ends_inside_a_character_says_so_once(tokenizer):
    decoder = tokenizer.decoder()
    assert "".join(map(decoder.push, tokenizer.encode("a🙂")[:-1])) == "a"
    assert (decoder.flush(), decoder.flush()) == ("\ufffd", "")


def test_control_tokens_stay_text_unless_they_are_parsed(tokenizer):
    text = tokenizer.decode([tokenizer.eos_id])
    assert tokenizer.encode(text, add_special=False) == [tokenizer.eos_id]
    as_text = tokenizer.encode(text, add_special=False, parse_special=False)
    assert tokenizer.decode(as_text, skip_special=True) == text


def test_no_merge_makes_a_control_token():
    tokens = ["<unk>", "<s>", "</s>", "<", "s", ">", "<s"]
    types = np.array([2, 3, 3, 1, 1, 1, 1], np.int32)
    metadata = {keys.MODEL: "llama", keys.TOKENS: tokens, keys.TYPES: types}
    tokenizer = tokenizer_of(metadata | {keys.ADD_SPACE_PREFIX: False})
    assert tokenizer.encode("<s>", add_special=False, parse_special=False) == [6, 5]


def test_bad_arguments_give_an_error(tokenizer):
    for id in (-1, 512):
        with pytest.raises(Error, match=f"no token {id}"):
            tokenizer.decode([id])
    with pytest.raises(Error, match="character 1 of the text"):
        tokenizer.encode("a\udcff")
    with pytest.raises(Error, match="not bytes"):
        tokenizer.encode(b"a")


def test_threads_share_a_new_tokenizer(metadata, tokenizer):
    texts = PROBE_TEXTS * 8
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer_of(metadata).encode, texts)) == list(
            map(tokenizer.encode, texts)
        )


@pytest.mark.parametrize("character", [" ", "\n", "e"])
def test_a_very_long_word_is_no_trouble(tokenizer, character):
    text = "a" + character * 50_000 + "b"
    assert tokenizer.decode(tokenizer.encode(text), skip_special=True) == text


def test_other_tokenizers_are_refused_by_name():
    with pytest.raises(Error, match="of the kind 't5'"):
        tokenizer_of({keys.MODEL: "t5"})


def test_llama_cpps_own_word_pieces_give_its_recorded_ids():
    path = published("bert-bge")
    tokenizer, (texts, ids) = (
        Tokenizer(read_gguf(path)),
        (path.with_suffix(f".gguf.{x}").read_text() for x in ("inp", "out")),
    )
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n"), ids.splitlines(), strict=False):
        assert tokenizer.encode(text, add_special=False) == list(map(int, line.split()))


@pytest.mark.parametrize("key", [keys.PRE, keys.OWN + "pre"])
def test_an_unknown_split_is_refused_by_name(key, tmp_path):
    with pytest.raises(Error, match="the pre-tokenizer 'kimi-k2' is not supported"):
        tokenizer_of(Folder(tmp_path, "gpt2").keys() | {key: "kimi-k2"})


def test_a_file_from_before_pre_tokenizers_loads_with_a_warning(tmp_path, caplog):
    metadata = Folder(tmp_path, "gpt2").keys()
    old = tokenizer_of({key: value for key, value in metadata.items() if key != keys.PRE})
    assert old.encode("it's 12345") == tokenizer_of(metadata).encode("it's 12345")
    assert "assuming gpt-2" in caplog.text


def test_other_peoples_files_stop_at_the_well_known_tokens(tmp_path):
    metadata = standard_keys(Folder(tmp_path, "gemma").keys())
    del metadata[keys.EOT_ID], metadata[keys.CHAT_TEMPLATE]
    assert tokenizer_of(metadata).stop_ids == {1, 7}


def test_keys_of_a_later_version_are_refused(metadata):
    with pytest.raises(Error, match="update ggufsmith"):
        tokenizer_of(metadata | {keys.OWN_VERSION: 2})


def test_any_wrong_key_gives_an_error_or_a_working_tokenizer(metadata):
    wrong = [
        *(None, True, "", "x", np.int64(-1), np.uint64(1 << 63), np.float32("nan")),
        *(
            [],
            ["a"],
            [""] * 512,
            ["\udcff ▁"] * 512,
            np.array([], np.uint32),
            np.array([5, 9, 600]),
        ),
        *(np.full(512, -1, np.int8), np.full(512, 6), np.full(512, np.nan), np.ones(512, bool)),
        *(np.full(512, 255, np.uint64), np.arange(512, dtype=np.uint16)),
    ]
    for key in {*metadata, keys.OWN_FLAGS, keys.OWN + "pre", keys.OWN + "nfc", keys.EOT_ID}:
        for value in wrong:
            with contextlib.suppress(Error):
                tokenizer = tokenizer_of(metadata | {key: value})
                ids = tokenizer.encode("Hello  <s> é🙂")
                assert all(0 <= id < len(tokenizer) for id in [*ids, *tokenizer.stop_ids])
                tokenizer.decode(ids)


def test_a_marker_that_an_old_converter_left_untyped_is_a_control_token(tmp_path):
    metadata = standard_keys(Folder(tmp_path, "gemma").keys())
    del metadata[keys.EOT_ID]
    metadata[keys.TYPES][7] = keys.TokenType.NORMAL
    old = tokenizer_of(metadata)
    assert (old.encode("<end_of_turn>"), old.stop_ids) == ([2, 7], {1, 7})
