"""Any tokenizer.json gives the ids of the tokenizers library, or is refused by name."""

import json
import random
import re

import pytest
from tokenizers import Tokenizer as Library

from ggufsmith.checkpoint.tokenizer.check import check_token_ids, fatal_tokens
from ggufsmith.checkpoint.tokenizer.vocabulary import read_vocabulary
from ggufsmith.errors import Error, notices
from support.fuzzing import seeds
from support.random_tokenizers import ESCAPE, NFC, OPTIONS, PREPEND, RandomTokenizer
from support.tokenizer_folders import tokenizer_of

REFUSALS = (
    "its rule .* is not supported|with word affixes|its post-processor|its model's unk_token"
    r"|WordPiece after|clean_text|handle_chinese_chars|lacks \[CLS\]"
)


def converted(folder, content, settings, checks=True):
    """Our tokenizer, the library's, and what the conversion warns of."""
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    library = Library.from_file(str(folder / "tokenizer.json"))
    config = {"model_type": "llama" if content["model"]["type"] == "BPE" else "bert"}
    with notices() as warnings:
        keys = read_vocabulary(folder, config, library.get_vocab_size())
        if checks and is_defined(library, content):
            check_token_ids(folder, config, keys)
    return tokenizer_of(keys), library, warnings


def is_defined(library, content):
    """The library may panic, or pick by chance among tokens that are alike once normalized."""
    added = content["added_tokens"]
    normalized = library.normalizer.normalize_str if library.normalizer else str
    sought = [normalized(token["content"]) for token in added if token["normalized"]]
    is_fatal = fatal_tokens([(token["content"], token) for token in added])
    return len(set(sought) - {""}) == len(sought) and not is_fatal


def assert_same_ids(ours, library, warnings, texts):
    for text in sorted(texts, key=len):
        library.encode_special_tokens = False
        assert ours.encode(text) == library.encode(text).ids, ascii(text)
        library.encode_special_tokens = True
        plain = library.encode(text, add_special_tokens=False).ids
        assert ours.encode(text, add_special=False, parse_special=False) == plain, ascii(text)
    assert not [warning for warning in warnings if "differs from the checkpoint's" in warning]


@pytest.mark.parametrize(("kind", "count"), [("bytes", 150), ("pieces", 200), ("words", 100)])
def test_fuzzed_tokenizers_give_the_librarys_ids_or_are_refused(kind, count, tmp_path):
    compared = 0
    for seed in seeds(count):
        case = RandomTokenizer(kind, random.Random(seed))
        try:
            ours, library, warnings = converted(
                tmp_path, case.content, case.settings, seed % 3 == 0
            )
            if is_defined(library, case.content):
                assert_same_ids(ours, library, warnings, case.texts)
                compared += 1
            else:
                ours.encode("".join(case.texts))
        except BaseException as error:  # a panic of the library is no Exception
            error.add_note(f"seed {seed}")
            if not (isinstance(error, Error) and re.search(REFUSALS, error.cause)):
                raise
    assert compared > len(seeds(count)) / 2


def metaspace(scheme="never", split=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def template(*parts):
    single = [{"Sequence" if x == "A" else "SpecialToken": {"id": x, "type_id": 0}} for x in parts]
    special = {"a": {"id": "a", "ids": [0], "tokens": ["a"]}}
    return {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special}


def small(pieces="", added=(), steps=(), named="", **model):
    """A file with a, b, the space and `pieces`, and its settings. An added token is its text and
    then its options."""
    tokens = dict.fromkeys(["a", "b", "▁", *pieces.split(), *filter(None, [named])])
    ids = {token: id for id, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": dict(ids), "merges": []} | model
    added = [*added, *[(named, "special")] * bool(named)]
    content = {"model": model, "pre_tokenizer": metaspace(), **dict(steps)}
    content["added_tokens"] = [
        {"content": text, "id": ids.setdefault(text, len(ids))} | {x: x in on for x in OPTIONS}
        for text, *on in added
    ]
    return content, {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": named or None}


def in_bytes(pieces, added=(), **model):
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return small(f"Ġ Ġa {pieces}", added, {"pre_tokenizer": step}, **model)


def in_words(pieces, added=(), unk_token="[UNK]"):
    cleaning = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
    steps = {"normalizer": {"type": "BertNormalizer", **cleaning}}
    steps |= {"pre_tokenizer": {"type": "BertPreTokenizer"}, "post_processor": template(*"aAa")}
    model = {
        "type": "WordPiece",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return small(pieces, added, steps, "[UNK]", unk_token=unk_token, **model)


def sequence(children, *steps):
    return {"type": "Sequence", children: steps}


BYTES = " ".join(f"<0x{byte:02X}>" for byte in range(256))
PREFIXED = {"normalizer": PREPEND, "pre_tokenizer": metaspace("always")}
RARE = {
    "no unknown token": (small("a▁", merges=["a ▁"]), "a? b"),
    "an unknown token for each": (small(named="<u>", unk_token="<u>"), "a??b"),
    "an unknown token that only the model names": (small("<u>", unk_token="<u>"), "a?b"),
    "bytes that are no fallback": (small(BYTES, named="<u>", unk_token="<u>"), "aé"),
    "an unknown byte": (in_bytes("ab", merges=["a b"], named="<u>", unk_token="<u>"), "axb"),
    "a dropped byte in a whole word": (in_bytes("ab", ignore_merges=True), "axb"),
    "whole words of pieces": (small("a▁b", ignore_merges=True), "a b"),
    "a repeated merge": (small("ab ba", merges=["a b", "b a", "a b"]), "aba"),
    "two kinds of prefix": (small("", [("b", "normalized")], PREFIXED), "ba"),
    "swallowed whitespace": (small("", [("\n", "lstrip", "rstrip")]), "a\n\nb"),
    "an added character": (small(BYTES, [("x", "single_word")], byte_fallback=True), "ax"),
    "an added word in bytes": (in_bytes("", [("Ġb",)], ignore_merges=True), " b"),
    "a letter of Unicode 16": (small("", [("ab", "single_word")]), "ab\U00013d14"),
    "a mark of Unicode 14": (small("\u0898 \u0323 ạ", steps={"normalizer": NFC}), "a\u0898\u0323"),
    "GGUF's mark in an ending": (in_words("##▁c c ####▁"), "c a▁c a▁"),
    "GGUF's mark in an added token": (in_words("", [("▁x",)]), "x ▁x"),
    "an ending that is added": (in_words("##b", [("##b",)]), "ab ##b"),
    "an added word in a longer one": (in_words("##b", [("c", "single_word")]), "cb"),
}  # fmt: skip


@pytest.mark.parametrize("name", RARE)
def test_a_rare_rule_is_followed(name, tmp_path):
    files, text = RARE[name]
    assert_same_ids(*converted(tmp_path, *files), [text])


def test_an_added_token_that_is_cleaned_away_is_never_found(tmp_path):
    ours, _, _ = converted(tmp_path, *in_words("", [("\0", "normalized")]))
    assert ours.encode("b\0", add_special=False) == [1]


DROPPING = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed", "invert": True}


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ({"normalizer": sequence("normalizers", PREPEND, PREPEND)}, "Prepend"),
        ({"pre_tokenizer": sequence("pretokenizers", metaspace(split=True), metaspace())}, "Meta"),
        ({"normalizer": ESCAPE, "pre_tokenizer": DROPPING}, "Removed"),
        ({"post_processor": template(*"aAA")}, "2 times"),
        ({"post_processor": template("a")}, "0 times"),
        ({"post_processor": sequence("processors", template(*"aA"), template("A"))}, "2 steps"),
    ],
)
def test_steps_that_only_look_like_known_ones_are_refused(steps, named, tmp_path):
    with pytest.raises(Error, match=named):
        converted(tmp_path, *small(steps=steps))


@pytest.mark.parametrize("files", [small(named="<u>", unk_token="b"), in_words("", unk_token="b")])
def test_two_unknown_tokens_are_refused(files, tmp_path):
    with pytest.raises(Error, match="unk_token 'b' is not that of tokenizer_config"):
        converted(tmp_path, *files)
