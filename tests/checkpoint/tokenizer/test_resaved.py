"""Leftovers, and damage from saving again. Each cure that a message gives is followed."""

import re
import shutil
from contextlib import suppress

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.errors import Error
from ggufsmith.evaluate.verify.text import check_text
from ggufsmith.text import keys
from support import peers
from support.command import succeed
from support.releases import same_tokenizers
from support.tiny import tiny
from support.tokenizer_folders import CORPUS, FIXTURES, Folder, stock_ids

_OPTIONS = st.sets(st.sampled_from(["lstrip", "rstrip", "normalized", "single_word", "special"]))


def original(tmp_path, family):
    """The ids of the corpus before any damage."""
    return Folder(tmp_path / "original", family).reference().encode(CORPUS)


def assert_cured(folder, wanted, caplog):
    caplog.clear()
    assert folder.ours().encode(CORPUS) == wanted
    assert caplog.messages == []


def test_an_eos_left_on_is_cured_by_saving_again(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").resave(add_eos_token=True)
    assert folder.ours().encode("a") == folder.reference().encode("a")
    assert "puts an end token after every text and no BOS" in caplog.text
    options = dict(re.findall(r"(add_\w+_token)=(True|False)", caplog.text))
    folder.resave(**{name: value == "True" for name, value in options.items()})
    assert_cured(folder, original(tmp_path, "llama"), caplog)


def test_an_eos_left_on_is_cured_in_the_converted_file(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").resave(add_eos_token=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny().folder / name, folder.path)
    paths = {"FILE": tmp_path / "closed.gguf", "NEW": tmp_path / "open.gguf"}
    convert(folder.path, paths["FILE"], type="F32")
    succeed(*(paths.get(w, w) for w in re.search("`ggufsmith (.*?)`", caplog.text)[1].split()))
    assert stock_ids(paths["NEW"], CORPUS) == original(tmp_path, "llama")


@pytest.mark.parametrize("switches", [{"add_eos_token": True}, {"add_bos_token": None}])
def test_without_a_tokenizer_json_the_cure_is_in_the_settings(switches, tmp_path, caplog):
    folder = Folder(tmp_path, "llama").without("tokenizer.json").settings(**switches)
    assert folder.ours().encode("a") == folder.reference().encode("a")
    options = dict(re.findall(r'"(add_\w+_token)": (true|false)', caplog.text))
    folder.settings(**{name: value == "true" for name, value in options.items()})
    assert_cured(folder, original(tmp_path, "llama"), caplog)


def test_a_model_without_a_bos_is_not_told_to_add_one(tmp_path, caplog):
    Folder(tmp_path, "gpt2").resave(add_eos_token=True).keys()
    assert "add_bos_token=False, add_eos_token=False" in caplog.text


@pytest.mark.parametrize(
    ("family", "wrong_class", "named"),
    [
        ("gpt2", "LlamaTokenizer", "a byte-level BPE vocabulary with the steps of SentencePiece"),
        ("gpt2", "GemmaTokenizer", "a byte-level BPE vocabulary with the steps of SentencePiece"),
        ("llama", "GPT2Tokenizer", "a SentencePiece vocabulary with the steps of byte-level BPE"),
    ],
)
def test_saving_through_the_wrong_class_is_named(family, wrong_class, named, tmp_path, caplog):
    folder = Folder(tmp_path, family).resave(wrong_class)
    with pytest.raises(Error, match=rf"tokenizer\.json: has {named}") as refusal:
        folder.keys()
    for name in re.findall(r"\w+\.json", refusal.value.way_out):
        shutil.copy(FIXTURES / family / name, folder.path)
    assert_cured(folder, original(tmp_path, family), caplog)


def test_a_split_that_a_class_of_the_same_kind_has_replaced_is_noticed(tmp_path, caplog):
    code = "".join(f"{word}.{word}_{word}({word})\n" for word in CORPUS.split())
    trained = transformers.Qwen2Tokenizer().train_new_from_iterator([code], vocab_size=512)
    folder, base = Folder(tmp_path, "gpt2").set("config.json", eos_token_id=0), tmp_path / "base"
    trained.save_pretrained(folder.path)
    trained.save_pretrained(base)
    folder.resave("GPT2Tokenizer", add_prefix_space=False)
    assert folder.ours().encode(code) != trained.encode(code)
    assert "splits text as gpt-2 does, which cuts through" in caplog.text
    for name in re.search(r"copy (\S+) and (\S+)", caplog.text).groups():
        shutil.copy(base / name, folder.path)
    assert_cured(folder, trained.encode(CORPUS), caplog)


def test_the_models_own_class_mends_the_steps_of_another(tmp_path):
    folder = Folder(tmp_path, "gpt2").set("config.json", model_type="qwen2")
    wanted = folder.reference().encode(CORPUS)
    folder.resave("LlamaTokenizer")
    assert folder.ours().encode(CORPUS) == stock_ids(folder.gguf(), CORPUS) == wanted


def test_a_qwen2_model_can_be_given_the_split_of_its_file(tmp_path, caplog):
    folder, text = Folder(tmp_path, "gpt2"), CORPUS
    wanted = folder.reference().encode(text)
    folder.set("config.json", model_type="qwen2")
    assert folder.ours().encode(text) == folder.reference().encode(text) != wanted
    folder.settings(tokenizer_class=re.search(r"set tokenizer_class to (\w+)", caplog.text)[1])
    caplog.clear()
    assert folder.ours().encode(text) == wanted
    (message,) = caplog.messages
    assert "transformers would put Qwen2's steps in its place" in message


@pytest.mark.parametrize("resaved", [False, True], ids=["transformers 4", "transformers 5"])
@pytest.mark.parametrize("stale", [{"<pad>": 300}, {"<pad>": 2}, {"</s>": 300}], ids=str)
def test_a_stale_list_of_added_tokens_is_named_and_ignored(stale, resaved, tmp_path, caplog):
    folder = Folder(tmp_path, "llama")
    tokens = (folder.resave() if resaved else folder).keys()[keys.TOKENS]
    assert folder.write("added_tokens.json", stale).keys()[keys.TOKENS] == tokens
    (message,) = caplog.messages
    assert re.search(r"added_tokens\.json: lists .* delete it", message)


def test_a_list_of_added_tokens_that_agrees_is_not_mentioned(tmp_path, caplog):
    Folder(tmp_path, "llama").add("<pad>").write("added_tokens.json", {"<pad>": 512}).keys()
    assert caplog.messages == []


def test_newer_settings_silence_the_old_files_as_in_transformers(tmp_path):
    folder = Folder(tmp_path, "llama", rows=514).write("added_tokens.json", {"<old>": 512})
    folder.write("special_tokens_map.json", {"eos_token": "<unk>", "sep_token": "<sep>"})
    assert folder.ours().encode("<old><sep>") == folder.reference().encode("<old><sep>")
    assert folder.ours().eos_id == folder.reference().eos_token_id


def test_stale_settings_do_not_displace_an_ordinary_piece(tmp_path, caplog):
    folder = Folder(tmp_path, "llama")
    with folder.editing("tokenizer_config.json") as settings:
        settings["added_tokens_decoder"]["260"] = {"content": "<old>"}
    assert folder.ours().encode(CORPUS) == folder.reference().encode(CORPUS)
    assert "tokenizer_config.json: lists '<old>' as 260" in caplog.text
    assert_cured(folder.unset("added_tokens_decoder"), original(tmp_path, "llama"), caplog)


def test_settings_that_lack_an_added_token_are_reported(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").add("<new>")
    with folder.editing("tokenizer_config.json") as settings:
        del settings["added_tokens_decoder"]["512"]
    assert folder.ours().encode("<new>") == [1, 512] != folder.reference().encode("<new>")
    assert re.search("lacks '<new>'.* remove its added_tokens_decoder", caplog.text)
    assert folder.unset("added_tokens_decoder").reference().encode("<new>") == [1, 512]


def test_an_old_map_that_overrules_the_settings_is_reported(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").resave()
    folder.write("special_tokens_map.json", {"eos_token": "<unk>"})
    assert folder.ours().eos_id == folder.reference().eos_token_id == 0
    assert re.search(r"special_tokens_map\.json: overrules .* delete it", caplog.text)
    assert folder.without("special_tokens_map.json").ours().eos_id == 2


def test_a_template_file_that_overrules_the_settings_is_reported(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").resave().settings(chat_template="newer")
    assert folder.keys()[keys.CHAT_TEMPLATE] == folder.reference().chat_template
    assert re.search(r"chat_template\.jinja: overrules .* delete it", caplog.text)
    assert folder.without("chat_template.jinja").keys()[keys.CHAT_TEMPLATE] == "newer"


def test_a_tokenizer_json_from_before_the_vocabulary_grew_is_named(tmp_path, caplog):
    folder = Folder(tmp_path, "llama")
    with folder.editing("tokenizer.json") as saved:
        ids = saved["model"]["vocab"] = dict(list(saved["model"]["vocab"].items())[:500])
        pairs = (m.split(" ") if isinstance(m, str) else m for m in saved["model"]["merges"])
        saved["model"]["merges"] = [[a, b] for a, b in pairs if {a, b, a + b} <= ids.keys()]
    folder.keys()
    assert "tokenizer.model has 512 tokens, but tokenizer.json overrules it" in caplog.text
    assert_cured(folder.without("tokenizer.json"), original(tmp_path, "llama"), caplog)


def test_a_token_added_without_a_row_does_not_make_its_file_a_leftover(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").add("<pad>")
    folder.rows = 512
    folder.keys()
    assert "left out" in caplog.text
    assert "delete" not in caplog.text


@pytest.mark.parametrize(
    ("family", "stale"),
    [
        ("opt", "llama/tokenizer.model"),
        ("gpt2", "llama/tokenizer.model"),
        ("llama", "opt/vocab.json"),
    ],
)
def test_another_tokenizers_vocabulary_is_passed_over(family, stale, tmp_path):
    folder = Folder(tmp_path, family)
    shutil.copy(FIXTURES / stale, folder.path)
    assert folder.ours().encode(CORPUS) == original(tmp_path, family)


def test_a_sentencepiece_file_under_mistrals_name_is_pointed_out(tmp_path, caplog):
    folder = Folder(tmp_path, "llama").without("tokenizer.json")
    (folder.path / "tokenizer.model").rename(folder.path / "tokenizer.model.v3")
    with pytest.raises(Error) as refusal:
        folder.keys()
    names = re.fullmatch(r"copy (\S+) to (\S+)", refusal.value.way_out).groups()
    shutil.copy(*(folder.path / name for name in names))
    assert_cured(folder, original(tmp_path, "llama"), caplog)


def test_tiktokens_ranks_are_not_called_damaged(tmp_path):
    folder = Folder(tmp_path, "llama").without("tokenizer.json")
    with pytest.raises(Error, match=r"tokenizer\.model: is tiktoken's"):
        folder.write("tokenizer.model", "IQ== 0\nIg== 1\n").keys()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("added_tokens.json", {"<a>": "one"}),
        ("special_tokens_map.json", {"eos_token": {"text": "</s>"}}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"one": "<a>"}}),
    ],
)
def test_the_file_that_is_damaged_is_the_one_named(name, content, tmp_path):
    with pytest.raises(Error, match=f"{name}: (damaged|.* not a whole number)"):
        Folder(tmp_path, "llama").unset("added_tokens_decoder").write(name, content).keys()


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("switches", [{}, {"add_bos_token": False}, {"add_eos_token": True}])
def test_code_llama_has_a_bos_unless_transformers_drops_it(file, switches, tmp_path):
    folder = Folder(tmp_path, "llama").set("tokenizer.json", post_processor=None)
    folder.without(*{"tokenizer.json", "tokenizer.model"} - {file})
    folder.write("tokenizer_config.json", {"tokenizer_class": "CodeLlamaTokenizer", **switches})
    assert folder.ours().encode(CORPUS) == folder.reference().encode(CORPUS)


def test_code_llamas_markers_need_no_listing(tmp_path):
    folder = Folder(tmp_path, "llama", rows=513).settings(tokenizer_class="CodeLlamaTokenizer")
    with folder.editing("tokenizer.json") as saved:
        saved["model"]["vocab"]["▁<PRE>"] = 512
    assert folder.ours().encode("▁<PRE>") == folder.reference().encode("▁<PRE>") == [1, 512]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"clean_up_tokenization_spaces": True},
        {
            "clean_up_tokenization_spaces": True,
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
        },
    ],
)
@same_tokenizers()
def test_llama_cpp_is_told_whether_decoding_takes_out_spaces(settings, tmp_path):
    folder = Folder(tmp_path, "gpt2").settings(**settings)
    reference = folder.reference()
    cleans = reference.decode(reference.encode("a , b")) != "a , b"
    code = (peers.source() / "src/llama-arch.cpp").read_text()
    assert folder.keys()[re.search(r'TOKENIZER_CLEAN_SPACES, *"(.*?)"', code)[1]] is cleans


def test_added_tokens_that_crash_the_library_convert_and_verify(tmp_path, caplog, capfd):
    folder = Folder(tmp_path, "gpt2").add("a ", rstrip=True).add("\t", lstrip=True)
    folder.check()
    assert "the tokenizers library crashes" in caplog.text
    converted = read_gguf(folder.gguf())
    assert all(check.passed for check in check_text(*[converted] * 2, folder.reference(), "a \t b"))
    assert "panic" not in capfd.readouterr().err


@settings(max_examples=40)
@given(st.dictionaries(st.text("a \t\n\u2000", min_size=1, max_size=3), _OPTIONS, max_size=4))
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_no_added_tokens_end_in_a_panic(tmp_path_factory, family, tokens):
    folder = Folder(tmp_path_factory.mktemp("added"), family)
    for content, options in tokens.items():
        folder.add(content, **dict.fromkeys(options, True))
    with suppress(Error):  # a panic is no Exception at all
        folder.check()
