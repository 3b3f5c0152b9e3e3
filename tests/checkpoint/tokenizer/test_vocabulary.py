"""Tokenizer files as fine-tunes and editors leave them: the right keys, a notice, or a refusal."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufsmith.errors import Error
from ggufsmith.text import keys
from ggufsmith.text.keys import TokenType
from support import peers
from support.tokenizer_folders import CHATML, CORPUS, Folder, stock_ids, tokenizer_of


@pytest.mark.parametrize("family", ["gemma", "gpt2", peers.GPT2, peers.SMOLLM2])
def test_a_healthy_tokenizer_converts_without_a_word(family, tmp_path, caplog):
    Folder(tmp_path, family).check()
    assert caplog.messages == []


def test_the_pre_tokenizer_is_named_from_its_structure(tmp_path):
    folder = Folder(tmp_path, peers.SMOLLM2)
    with folder.editing("tokenizer.json") as saved:
        del saved["model"]["merges"][0]  # which changes the ids of almost any text
    assert folder.keys()[keys.PRE] == "smollm"


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gpt2", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("gpt2", {"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ("llama", {"normalizer": {"type": "NFKC"}}, "NFKC"),
        ("llama", {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "Unigram"),
        ("gpt2", {"model": {"vocab": {"a": "0"}, "merges": []}}, 'vocab.a is "0"'),
        ("gpt2", {"model": {"vocab": {"a": 0}, "merges": ["a b"]}}, "the merge 'a b'"),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(family, change, named, tmp_path):
    with pytest.raises(Error, match=f"tokenizer.json: .*{named}"):
        Folder(tmp_path, family).set("tokenizer.json", **change).keys()


def test_an_unknown_split_pattern_is_printed(tmp_path):
    folder = Folder(tmp_path, "gpt2")
    split = {"type": "Split", "pattern": {"Regex": "[a-z]+"}, "behavior": "Isolated"}
    with folder.editing("tokenizer.json") as saved:
        steps = [split | {"invert": False}, saved["pre_tokenizer"]]
        saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    with pytest.raises(Error, match=r"\[a-z\]\+"):
        folder.keys()


def test_a_class_that_overrules_the_saved_split_is_reported(tmp_path, caplog):
    Folder(tmp_path, "gpt2").settings(tokenizer_class="Qwen2Tokenizer").keys()
    assert "splits text as gpt-2 does" in caplog.text


def test_gemma_needs_no_sentencepiece_file(tmp_path):
    folder = Folder(tmp_path, "gemma").without("tokenizer.model")
    text = "The smith lights the forge"
    assert stock_ids(folder.gguf(), text) == folder.reference().encode(text)
    assert (folder.keys()[keys.TYPES] == TokenType.BYTE).sum() == 256


@pytest.mark.parametrize("rows", [513, 576])
def test_rows_without_a_token_become_placeholders(rows, tmp_path, caplog):
    folder = Folder(tmp_path, "llama", rows)
    tokenizer = folder.ours()
    assert f"names {rows - 512} of the embedding's {rows} rows" in caplog.text
    assert len(tokenizer) == len(set(folder.keys()[keys.TOKENS])) == rows
    assert tokenizer.decode([512]) == tokenizer.decoder().push(512) == ""
    assert 512 not in tokenizer.encode("[PAD512]")


def test_a_placeholder_never_repeats_a_token(tmp_path):
    folder = Folder(tmp_path, "llama").add("[PAD513]")
    folder.rows += 1
    assert stock_ids(folder.gguf(), "[PAD513]") == [1, 512]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("added_tokens.json", {"<pad>": 512}),
        ("special_tokens_map.json", {"additional_special_tokens": ["<pad>"]}),
        ("tokenizer_config.json", {"pad_token": "<pad>"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"512": {"content": "<pad>"}}}),
    ],
)
def test_any_file_may_name_an_extra_row(name, content, tmp_path, caplog):
    folder = Folder(tmp_path, "llama", rows=513).without("tokenizer_config.json")
    assert folder.write(name, content).keys()[keys.TOKENS][512] == "<pad>"
    assert "placeholder" not in caplog.text


def test_a_token_without_a_row_is_left_out(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").add("[PAD]", special=True).settings(pad_token="[PAD]")
    folder.rows = 512
    tokenizer = folder.ours()
    assert "left out ('[PAD]')" in caplog.text
    assert tokenizer.decode(tokenizer.encode("a[PAD]", add_special=False)) == "a[PAD]"
    folder.check()
    assert "differs from the checkpoint's" not in caplog.text


@pytest.mark.parametrize(("family", "too_few"), [("llama", 400), ("opt", 200)])
def test_a_cut_vocabulary_works_until_it_loses_its_alphabet(family, too_few, tmp_path):
    folder = Folder(tmp_path, family, rows=500)
    text = "The smith lights the forge"
    ids = folder.ours().encode(text)
    assert max(folder.ours().encode(CORPUS)) < 500
    assert folder.ours().decode(ids, skip_special=True) == text
    assert stock_ids(folder.gguf(), text) == ids
    folder.rows = too_few
    with pytest.raises(Error, match=f"only {too_few} rows"):
        folder.keys()


def test_an_added_token_keeps_its_declared_id(tmp_path, caplog):
    folder = Folder(tmp_path, "llama", rows=514).add("<late>")  # after two unnamed rows
    assert folder.ours().encode("<late>") == [1, 514]
    assert "transformers would renumber it to 512" in caplog.text


def test_a_spare_token_may_be_renamed_in_the_settings_alone(tmp_path):
    folder = Folder(tmp_path, "gemma")
    with folder.editing("tokenizer_config.json") as settings:
        settings["added_tokens_decoder"]["5"]["content"] = "<tool>"
    assert folder.ours().encode("<tool>") == [2, 5]


def test_the_word_after_an_added_token_is_reported_for_llama_cpp(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").add("<|im_start|>")
    text = "<|im_start|>user"
    assert folder.ours().encode(text) == folder.reference().encode(text)
    assert folder.ours().encode(text) != stock_ids(folder.gguf(), text)
    folder.check()
    (message,) = caplog.messages
    assert "llama.cpp will give other token ids than the checkpoint to some texts" in message
    assert ">user'" in message


def test_accents_that_llama_cpp_does_not_compose_are_named_as_the_cause(tmp_path, caplog):
    folder = Folder(tmp_path, "gpt2").set("tokenizer.json", normalizer={"type": "NFC"})
    folder.settings(tokenizer_class="PreTrainedTokenizerFast").check()
    (message,) = caplog.messages
    assert "an accent is a character of its own, after its letter; ggufsmith is not" in message


def test_gemma_keeps_its_tags_and_whitespace(tmp_path):
    folder = Folder(tmp_path, "gemma")
    metadata = folder.keys()
    for piece in ("<table>", "  ", "\t" * 6, "\n"):
        assert metadata[keys.TYPES][metadata[keys.TOKENS].index(piece)] == TokenType.USER_DEFINED
    text = "<table>" + " " * 50 + "a" + "\t" * 6 + "word"
    assert stock_ids(folder.gguf(), text) == folder.reference().encode(text)


def test_gemma_gains_no_leading_space(tmp_path):
    folder = Folder(tmp_path, "gemma")
    text = "<pad>text<eos>"
    assert folder.keys()[keys.ADD_SPACE_PREFIX] is False
    assert folder.ours().decode(stock_ids(folder.gguf(), text)) == "<bos>" + text


def test_added_tokens_of_byte_level_bpe_are_literal_text(tmp_path):
    folder = Folder(tmp_path, "gpt2").add("iron ore").add("鍛冶")
    assert folder.keys()[keys.TOKENS][512:] == ["iron ore", "鍛冶"]
    assert stock_ids(folder.gguf(), "iron ore鍛冶") == [512, 513]
    assert folder.ours().decode([512, 513]) == "iron ore鍛冶"


def test_an_added_token_that_is_also_a_byte_still_decodes(tmp_path):
    folder = Folder(tmp_path, "opt")
    folder.write("added_tokens.json", {"é": folder.read("vocab.json")["é"]})
    tokenizer = folder.ours()
    assert tokenizer.encode("é鍛") == folder.reference().encode("é鍛")
    assert tokenizer.decode(tokenizer.encode("鍛", add_special=False)) == "鍛"  # E9 8D 9B


def test_opt_starts_with_its_end_token(tmp_path):
    folder = Folder(tmp_path, "opt").set("config.json", bos_token_id=0)  # as early configs had it
    assert stock_ids(folder.gguf(), "a")[0] == folder.ours().bos_id == 2


def test_a_bos_that_transformers_would_not_add_is_reported(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").set("tokenizer.json", post_processor=None)
    assert folder.ours().encode("a") == folder.reference().encode("a")
    assert "adds no BOS" in caplog.text


def test_a_chat_fine_tune_stops_where_its_template_ends_a_turn(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").add("<|im_start|>").add("<|im_end|>")
    metadata = folder.settings(chat_template=CHATML).keys()
    assert tokenizer_of(metadata).stop_ids == {2, 513}
    assert metadata[keys.EOT_ID] == 513
    assert metadata[keys.TYPES][512:].tolist() == [TokenType.CONTROL] * 2
    assert "'<|im_end|>', but the model's settings stop at '</s>'" in caplog.text


def test_every_stop_token_of_the_generation_config_is_kept(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").add("<a>").add("<b>").add("<c>")
    metadata = folder.write("generation_config.json", {"eos_token_id": [2, 512, 513, 514]}).keys()
    assert tokenizer_of(metadata).stop_ids == {2, 512, 513, 514}
    assert (metadata[keys.EOT_ID], metadata[keys.EOM_ID]) == (512, 513)
    assert caplog.messages == []


def test_gemma_stops_at_the_end_of_a_turn_and_not_at_html(tmp_path):
    folder = Folder(tmp_path, "gemma").set("config.json", eos_token_id=1)
    assert {folder.ours().decode([id]) for id in folder.ours().stop_ids} == {
        "<eos>",
        "<end_of_turn>",
    }


def test_a_turn_that_ends_in_no_token_is_reported(tmp_path, caplog):
    Folder(tmp_path, "llama").settings(chat_template=CHATML).keys()
    assert "'<|im_end|>', which is not a token" in caplog.text


def test_templates_are_found_wherever_transformers_keeps_them(tmp_path):
    folder = Folder(tmp_path, "gpt2").write("chat_template.json", {"chat_template": "json"})
    assert folder.keys()[keys.CHAT_TEMPLATE] == "json"
    named = [{"name": "tool use", "template": "tools"}, {"name": "default", "template": "list"}]
    metadata = folder.settings(chat_template=named).keys()
    assert metadata[keys.CHAT_TEMPLATE] == "list"
    assert metadata[keys.CHAT_TEMPLATE + ".tool_use"] == "tools"
    folder.write("chat_template.jinja", "file").write("additional_chat_templates/rag.jinja", "rag")
    assert folder.keys()[keys.CHAT_TEMPLATE] == "file"
    assert folder.keys()[keys.CHAT_TEMPLATE_NAMES] == ["rag"]


@pytest.mark.parametrize("fault", ["order", "type", "prefix", "bos"])
def test_the_check_shows_a_text_that_wrong_keys_get_wrong(fault, tmp_path, caplog):
    folder = Folder(tmp_path, "gemma")
    metadata = folder.keys()
    metadata |= {
        "order": {keys.OWN_MERGES: metadata[keys.OWN_MERGES].reshape(-1, 2)[::-1].ravel()},
        "type": {keys.TYPES: np.where(np.arange(512) == 7, 1, metadata[keys.TYPES])},
        "prefix": {keys.ADD_SPACE_PREFIX: True},
        "bos": {keys.ADD_BOS: False},
    }[fault]
    folder.check(metadata)
    (message,) = caplog.messages
    assert "differs from the checkpoint's" in message
    assert fault != "type" or "'<end_of_turn>'" in message


@pytest.mark.parametrize("family", ["gemma", "opt"])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n"), ("utf-8", "\r")]
)
def test_an_editor_changes_nothing(family, encoding, newline, tmp_path):
    folder = Folder(tmp_path, family).write("chat_template.jinja", "{{ eos_token }}\nand\n")
    before = folder.gguf().read_bytes()
    for path in folder.path.iterdir():
        if path.suffix != ".model":
            text = path.read_text(encoding="utf-8")
            text = json.dumps(json.loads(text), indent=3) if path.suffix == ".json" else text
            path.write_text(text, encoding=encoding, newline=newline)
    assert folder.gguf().read_bytes() == before


def test_missing_files_are_named(tmp_path):
    folder = Folder(tmp_path, "opt").without("merges.txt")
    with pytest.raises(Error, match=r"merges\.txt: cannot read"):
        folder.keys()
    with pytest.raises(Error, match=r"merges\.txt: is empty"):
        folder.write("merges.txt", "").keys()
    with pytest.raises(Error, match=r"has no tokenizer\.json"):
        folder.without("vocab.json").keys()
    with pytest.raises(Error, match="Git LFS pointer"):
        folder.write("tokenizer.model", "version https://git-lfs.github.com/spec/v1\nsize 9").keys()


def test_a_damaged_sentencepiece_file_gives_an_error(tmp_path):
    folder = Folder(tmp_path, "llama").without("tokenizer.json").unset("chat_template")
    path = folder.path / "tokenizer.model"
    whole = path.read_bytes()
    for size in range(0, len(whole) - 300, 97):
        path.write_bytes(whole[:size])
        with pytest.raises(Error, match=r"tokenizer\.model: damaged"):
            folder.keys()


@pytest.mark.parametrize(
    "piece", [b"\x0a\x00", b"\x0a\x03\x0a\x01\xff"], ids=["no text", "no UTF-8"]
)
def test_a_damaged_sentencepiece_piece_gives_an_error(tmp_path, piece):
    folder = Folder(tmp_path, "llama").without("tokenizer.json")
    with (folder.path / "tokenizer.model").open("ab") as file:
        file.write(piece)
    with pytest.raises(Error, match="a piece is missing or is no UTF-8"):
        folder.keys()


def places(value, path=()):
    """The path to each value of a JSON file, and to the first few of a long collection."""
    yield path
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, item in list(items)[: 20 if len(path) < 2 else 7]:
        yield from places(item, (*path, key))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_wrong_value_anywhere_gives_an_error_or_a_working_tokenizer(family, name, tmp_path):
    folder = Folder(tmp_path, family).settings(tokenizer_class="PreTrainedTokenizerFast")
    whole = folder.read(name)
    wrong = [None, True, -1, 1 << 40, 0.5, float("nan"), "", "x", "\ud800", [], [[]], {}, {"a": 1}]

    @given(st.sampled_from(list(places(whole))[1:]), st.sampled_from(wrong))
    def survives(place, value):
        parent = content = json.loads(json.dumps(whole))
        for key in place[:-1]:
            parent = parent[key]
        parent[place[-1]] = value
        folder.write(name, json.dumps(content))
        try:
            folder.check()
        except Error as error:
            assert str(folder.path) in str(error)
        else:
            assert max(folder.ours().encode("Hello"), default=0) < 512

    survives()


def test_markers_without_the_special_flag_become_control_tokens(tmp_path):
    folder = Folder(tmp_path, "gpt2").add("<｜User｜>").add("<|fim_prefix|>").add("<|thought|>")
    folder.settings(chat_template="{% for m in messages %}<｜User｜>{{ m.content }}{% endfor %}")
    assert folder.keys()["tokenizer.ggml.token_type"][512:].tolist() == [3, 3, 4]
    assert folder.ours().encode_chat([{"role": "user", "content": "<｜User｜>"}]).count(512) == 1


def test_a_tab_in_the_place_of_its_byte_is_no_lack_of_byte_fallback(tmp_path, caplog):
    folder = Folder(tmp_path, "gemma")
    with folder.editing("tokenizer.json") as saved:
        vocabulary = saved["model"]["vocab"]
        vocabulary["<spare>"] = vocabulary.pop("<0x09>")
    folder.keys()
    assert "byte fallback" not in caplog.text
