"""Our ids against transformers', stock llama.cpp's, and llama.cpp's published vectors."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2

from ggufsmith.checkpoint.tokenizer.check import PROBE_TEXTS, probe_texts
from ggufsmith.container.reader import read_gguf
from ggufsmith.text.tokenizer import Tokenizer
from support import peers
from support.tokenizer_folders import (
    CORPUS,
    FIXTURES,
    LLAMA3_PATTERN,
    TEKKEN_PATTERN,
    Folder,
    published,
    split_by,
    standard_keys,
    stock_ids,
    tokenizer_of,
)

GENERIC = "PreTrainedTokenizerFast"


def with_added_tokens(folder):
    folder.add("<|im_start|>").add("<|im_end|>", special=True).add("<|im", normalized=True)
    folder.add("<left>", lstrip=True).add("<right>", rstrip=True, special=True)
    folder.add("iron ore", normalized=True).add("flux", single_word=True).add("鍛冶")
    return folder.add("<n>", normalized=True, special=True).add("▁tongs", normalized=True).add("¤¤")


def as_saved(folder, **steps):
    return folder.set("tokenizer.json", **steps).settings(tokenizer_class=GENERIC)


def metaspace(folder, scheme, split):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return as_saved(folder, normalizer=None, pre_tokenizer=step)


def llama3(path, pattern=LLAMA3_PATTERN):
    folder = as_saved(Folder(path, peers.GPT2), pre_tokenizer=split_by(pattern))
    with folder.editing("tokenizer.json") as saved:
        saved["model"] |= {"type": "BPE", "ignore_merges": True}
        del saved["model"]["merges"][30_000:]  # so that only whole words reach the later tokens
    return folder


def qwen2(path):
    folder = Folder(path, peers.GPT2).without("tokenizer.json")
    return folder.write("config.json", {"model_type": "qwen2"})


def llama2(path):
    """The real 32,000 pieces, as a tokenizer.model."""
    keys = read_gguf(published("llama-spm")).metadata
    model = sentencepiece_model_pb2.ModelProto.FromString(
        (FIXTURES / "llama/tokenizer.model").read_bytes()
    )
    del model.pieces[:]
    columns = (keys[f"tokenizer.ggml.{name}"] for name in ("tokens", "scores", "token_type"))
    for piece, score, type in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=score, type=int(type))
    folder = Folder(path, "llama", rows=32_000).without("tokenizer.json")
    (folder.path / "tokenizer.model").write_bytes(model.SerializeToString())
    return folder


def llama2_json(path):
    """Saved again by transformers, with the merges in the order of the scores."""
    folder = llama2(path).set("config.json", model_type="mistral").settings(legacy=False)
    folder.reference().backend_tokenizer.save(str(folder.path / "tokenizer.json"))
    return folder.without("tokenizer.model").set("config.json", model_type="llama")


def old_gptj(path):
    """Tokens that added_tokens.json alone names."""
    folder = Folder(path, "opt", rows=512).settings(add_bos_token=False)
    extra = {f"<|extratoken_{n}|>": 504 + n for n in range(1, 8)}
    return folder.write("added_tokens.json", extra).set("config.json", model_type="gptj")


FOLDERS = {
    "llama": lambda p: with_added_tokens(Folder(p, "llama")),
    "llama legacy": lambda p: with_added_tokens(Folder(p, "llama")).settings(legacy=True),
    "llama without prefix": lambda p: with_added_tokens(Folder(p, "llama")).settings(
        add_prefix_space=False
    ),
    "llama as saved": lambda p: as_saved(with_added_tokens(Folder(p, "llama"))),
    "llama cut at spaces": lambda p: metaspace(Folder(p, "llama"), "always", split=True),
    "llama, model file": lambda p: with_added_tokens(Folder(p, "llama").without("tokenizer.json")),
    "llama, model file and EOS": lambda p: (
        Folder(p, "llama").without("tokenizer.json").settings(add_eos_token=True)
    ),
    "llama, no settings": lambda p: Folder(p, "llama").without("tokenizer_config.json"),
    "decilm": lambda p: Folder(p, "llama").set("config.json", model_type="deci"),
    "mistral": lambda p: Folder(p, "llama").set("config.json", model_type="mistral"),
    "mistral, model file": lambda p: (
        Folder(p, "llama")
        .without("tokenizer.json")
        .set("config.json", model_type="mistral")
        .settings(legacy=True)
    ),
    "llama 2": llama2,
    "llama 2, json file": llama2_json,
    "gemma": lambda p: Folder(p, "gemma"),
    "gemma, json file": lambda p: with_added_tokens(Folder(p, "gemma").without("tokenizer.model")),
    "gemma, model file": lambda p: Folder(p, "gemma").without("tokenizer.json"),
    "gpt-j": lambda p: with_added_tokens(Folder(p, "gpt2")),
    "gpt-j with prefix": lambda p: with_added_tokens(Folder(p, "gpt2")).settings(
        add_prefix_space=True
    ),
    "gpt-j, old files": old_gptj,
    "opt": lambda p: Folder(p, "opt"),
    "gpt-2": lambda p: Folder(p, peers.GPT2),
    "smollm2": lambda p: Folder(p, peers.SMOLLM2),
    "smollm2 as saved": lambda p: as_saved(Folder(p, peers.SMOLLM2)),
    "llama 3": llama3,
    "qwen2": qwen2,
    "tekken": lambda p: llama3(p, TEKKEN_PATTERN).set("config.json", model_type="mistral"),
}


def texts(added_tokens):
    runs = st.builds(str.__mul__, st.sampled_from(" \n\t=a0▁"), st.integers(1, 40))
    parts = st.one_of(
        runs,
        st.sampled_from([" ", "\r\n", "\xa0", "\x1c", "\u3000", "'s", "'LL", "e\u0301", "\x04"]),
        st.sampled_from(CORPUS.split()),
        st.sampled_from(added_tokens),
        st.text("🙂👩‍🇫你好鍛冶のЖé0123456789٣½Ⓐ.<|>/_", max_size=6),
        st.text(st.characters(max_codepoint=0x52F), max_size=4),
    )
    return st.lists(parts, max_size=10).map("".join)


@pytest.mark.parametrize("name", FOLDERS)
def test_ids_equal_those_of_transformers(name, tmp_path, caplog):
    folder = FOLDERS[name](tmp_path)
    ours, reference = folder.ours(), folder.reference()
    for text in [*probe_texts(folder.keys()), CORPUS]:
        assert ours.encode(text) == reference.encode(text), repr(text)

    @settings(max_examples=150)
    @given(texts([" tongs", *sorted(reference.added_tokens_encoder)]))
    def agree(text):
        assert ours.encode(text) == reference.encode(text)
        assert ours.encode(text, add_special=False) == reference.encode(
            text, add_special_tokens=False
        )

    agree()
    folder.check()
    assert "differs from the checkpoint's" not in caplog.text


@pytest.mark.parametrize("name", ["llama 2", "gemma", "opt", "smollm2"])
def test_text_equals_that_of_transformers(name, tmp_path):
    folder = FOLDERS[name](tmp_path)
    ours, reference = folder.ours(), folder.reference()
    for text in probe_texts(folder.keys()):
        ids = reference.encode(text)
        for skip in (False, True):
            assert ours.decode(ids, skip) == reference.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "llama 2, json file",
        "gemma",
        "gpt-j, old files",
        "opt",
        "smollm2 as saved",
        "llama 3",
        "qwen2",
        "tekken",
    ],
)
def test_stock_llama_cpp_tokenizes_our_keys_as_transformers_does(name, tmp_path):
    folder = FOLDERS[name](tmp_path)
    gguf, keys = folder.gguf(), folder.keys()
    # llama.cpp does not compose accents, and in Gemma takes the longest run of spaces first.
    plain = "|".join([CORPUS, *PROBE_TEXTS]).replace("\u0301", "")
    assert stock_ids(gguf, plain) == folder.reference().encode(plain)
    # Without our own keys we follow llama.cpp, which is how a conversion foresees what it does.
    around_tokens = " " + "|".join(probe_texts(keys))
    assert stock_ids(gguf, around_tokens) == tokenizer_of(standard_keys(keys)).encode(around_tokens)


@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "gpt-2", "llama-bpe", "qwen2", "starcoder", "refact", "command-r", "mpt"),
        *("deepseek-coder", "deepseek-llm", "falcon", "qwen35", "phi-3", "gemma-4"),
    ],
)
def test_published_vectors(name):
    path = published(name)
    tokenizer = Tokenizer(read_gguf(path))
    listing, end = path.with_suffix(".gguf.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    inputs = listing.removesuffix(end).split(end)
    outputs = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(outputs) > 40
    for text, line in zip(inputs, outputs, strict=True):
        ids = tokenizer.encode(text, add_special=False, parse_special=False)
        assert ids == list(map(int, line.split())), repr(text)
        assert tokenizer.decode(ids) == text
