"""A checkpoint whose only tokenizer file is Mistral's tekken.json."""

import pytest

from ggufsmith.checkpoint.tokenizer.check import probe_texts
from ggufsmith.errors import Error
from ggufsmith.text import keys
from support.releases import same_tokenizers
from support.tokenizer_folders import CORPUS, TEKKEN_PATTERN, Folder, stock_ids, write_tekken

TEXT = CORPUS + " theName zzzz\nzzzz 1234234"
THOUSANDS = TEKKEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")


def tekken(path, **options):
    folder = Folder(path, "llama").set("config.json", model_type="mistral")
    write_tekken(folder.path, **options)
    return folder


@pytest.mark.parametrize(
    ("pattern", "pre"), [(TEKKEN_PATTERN, "tekken"), (THOUSANDS, "tekken-num3")], ids=["1", "3"]
)
def test_ids_are_those_of_transformers_after_a_bos(pattern, pre, tmp_path, caplog):
    folder = tekken(tmp_path, pattern=pattern).write("chat_template.jinja", "{{ bos_token }}")
    ours, reference = folder.ours(), folder.reference()
    assert (len(ours), folder.keys()[keys.PRE]) == (len(reference), pre)
    for text in [TEXT, *probe_texts(folder.keys())]:
        assert ours.encode(text) == [1, *reference.encode(text, add_special_tokens=False)]
    assert (ours.stop_ids, ours.encode_chat([{"role": "user"}])) == ({2}, [1])
    folder.check()
    assert caplog.messages == []


def test_stock_llama_cpp_gives_the_same_ids(tmp_path):
    folder = tekken(tmp_path)
    assert stock_ids(folder.gguf(), TEXT) == [1, *folder.reference().encode(TEXT)]


def test_an_old_file_has_the_special_tokens_of_mistrals_library(tmp_path):
    ours = tekken(tmp_path, markers=None, version="v3").ours()
    text = "[INST][TOOL_CALLS]<pad>[SYSTEM_PROMPT][TOOL_CONTENT]<SPECIAL_20>a"
    assert ours.encode(text) == [1, 3, 9, 11, 17, 19, 20, 24 + ord("a")]


def test_the_settings_can_turn_the_bos_off(tmp_path):
    folder = tekken(tmp_path).write("tokenizer_config.json", {"add_bos_token": False})
    assert folder.ours().encode("a") == folder.reference().encode("a")


def test_the_lack_of_a_chat_template_is_reported(tmp_path, caplog):
    tekken(tmp_path).keys()
    assert "put the model's chat_template.jinja beside it" in caplog.text


@same_tokenizers()
def test_a_tokenizer_json_with_another_split_is_reported(tmp_path, caplog):
    folder = tekken(tmp_path).resave()
    wanted = folder.reference().encode(TEXT)
    with folder.editing("tokenizer.json") as saved:
        saved["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False}
    assert folder.ours().encode(TEXT, add_special=False) != wanted
    assert "to follow that, delete tokenizer.json" in caplog.text
    assert folder.without("tokenizer.json").ours().encode(TEXT, add_special=False) == wanted


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda t: (t.pop("special_tokens"), t["config"].update(version="v11")), "special_tokens"),
        (lambda t: t["config"].update(default_num_special_tokens=1 << 40), "do not fit"),
        (lambda t: t["config"].update(default_vocab_size=3), "do not fit"),
        (lambda t: t["config"].update(pattern="[a-z]+"), r"\[a-z\]\+.* is not supported"),
        (lambda t: t["vocab"].pop(7), "ranks"),
        (lambda t: t["vocab"][300].update(token_bytes="AA=="), "repeated"),
        (lambda t: t["vocab"][300].update(token_bytes="AAAA" * 400), "bytes long"),
        (lambda t: t["vocab"][300].update(token_bytes="?"), "damaged"),
        (lambda t: t["special_tokens"][3].update(token_str=5), "token_str is 5"),
        (lambda t: t.pop("config"), "damaged"),
    ],
)
def test_a_damaged_file_is_refused(damage, named, tmp_path):
    folder = tekken(tmp_path)
    with folder.editing("tekken.json") as content:
        damage(content)
    with pytest.raises(Error, match=rf"tekken\.json: .*{named}"):
        folder.keys()
