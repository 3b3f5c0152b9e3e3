"""Each split, against stock llama.cpp and against the tokenizers library."""

import json
import random
import re
from functools import cache

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ggufsmith.container.weights import Weights
from ggufsmith.container.writer import write_gguf
from ggufsmith.errors import Error
from ggufsmith.text import keys
from ggufsmith.text.splits import ALIASES, SPLITS
from support import peers
from support.tokenizer_folders import Folder, stock_ids, tokenizer_of

_PARTS = (
    *(" ", " ", " ", "  ", "\n", "\r\n", "\t", "a", "get", "Name", "HTTP", "é", "Жук", "e\u0301"),
    *("1", "23", "4567", "²", "'s", "'LL", ".", ",", "!?", "(", "/", "+", "=", "$", "`", "|", "_"),
    *("你好", "。", "の", "한", "🙂", "\x04", "…", "，"),
)
TEXT = "".join(random.Random(0).choices(_PARTS, k=1500))
NEWER_THAN_STOCK = ("minicpm5", "tekken-num3")


@cache
def greedy_model():
    """Trained with no split at all, so that its merges would cross any cut that is missing."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return json.loads(tokenizer.to_str())["model"]


def foreign_keys(pre):
    ids = greedy_model()["vocab"]
    whole = ["Nameget", "getName", "getget", "Ġgeta"]  # which no merge makes
    tokens = [*sorted(ids, key=ids.get), *(word for word in whole if word not in ids), "<s>"]
    return {
        "general.architecture": "llama",
        keys.MODEL: "gpt2",
        keys.PRE: pre,
        keys.TOKENS: tokens,
        keys.TYPES: np.array([1] * (len(tokens) - 1) + [3], np.int32),
        keys.MERGES: [" ".join(pair) for pair in greedy_model()["merges"]],
        keys.NAMED_IDS["bos_token"]: len(tokens) - 1,
    }


@cache
def names_in_llama_cpp():
    """The names of each branch that reads the key, with its kind of split and its switches."""
    code = (peers.source() / "src/llama-vocab.cpp").read_text()
    branches = re.findall(r"(tokenizer_pre == [^{]*)\{([^}]*)\}", code)
    return {name: body for test, body in branches for name in re.findall('"(.+?)"', test)}


def patterns_in_llama_cpp(name):
    code = (peers.source() / "src/llama-vocab.cpp").read_text()
    kind = re.search(r"pre_type = (\w+)", names_in_llama_cpp()[name])[1]
    body = re.search(rf"case {kind}:.*?regex_exprs = \{{\n(.*?)\n *\}};", code, re.DOTALL)[1]
    return [json.loads(text) for text in re.findall(r'^ *(".*"),', body, re.MULTILINE)]


def library(patterns):
    tokenizer = Tokenizer.from_str(json.dumps({"model": greedy_model()}))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def folder_with(path, tokenizer):
    folder = Folder(path, "gpt2", rows=tokenizer.get_vocab_size())
    folder.write("config.json", {"model_type": "llama"})
    # As DeepSeek's checkpoints have it.
    folder.write("tokenizer_config.json", {"tokenizer_class": "LlamaTokenizerFast"})
    return folder.write("tokenizer.json", tokenizer.to_str())


@pytest.mark.parametrize(
    "pre",
    [
        *(
            pre
            for pre, split in SPLITS.items()
            if pre not in NEWER_THAN_STOCK and not split.stock_name
        ),
        *("bailingmoe", "grok-2", "chatglm-bpe", "minimax-m2"),  # which have their own patterns
    ],
)
def test_another_tools_file_gets_the_ids_of_stock_llama_cpp(pre, tmp_path):
    # llama.cpp's stand-in for the patterns that know capitals holds only for ASCII's letters.
    cased = ALIASES.get(pre, pre) in ("tekken", "gpt-4o")
    text = re.sub("[Ж\u0301]", "", TEXT) if cased else TEXT
    write_gguf(tmp_path / "theirs.gguf", Weights("", foreign_keys(pre), {}))
    assert tokenizer_of(foreign_keys(pre)).encode(text) == stock_ids(tmp_path / "theirs.gguf", text)


@pytest.mark.parametrize("name", [*ALIASES, *NEWER_THAN_STOCK])
def test_a_name_means_what_it_does_in_llama_cpps_source(name):
    branch, text = names_in_llama_cpp()[name], re.sub("[Ж\u0301]", "", TEXT[:1500])
    reference = library(patterns_in_llama_cpp(name))
    ours = tokenizer_of(foreign_keys(name) | {keys.OWN + "whole_words": False})
    assert ours.encode(text, add_special=False) == reference.encode(text).ids
    split = SPLITS[ALIASES.get(name, name)]
    assert split.whole_words == ("ignore_merges = true" in branch)
    assert split.add_bos == ("add_bos = true" in branch)


@pytest.mark.parametrize(
    "pre", ["deepseek-coder", "deepseek-llm", "deepseek-v3", "viking", "seed-coder", "qwen35"]
)
def test_a_checkpoint_converts_with_the_split_of_its_file(pre, tmp_path, caplog):
    reference = library(patterns_in_llama_cpp(pre))
    folder = folder_with(tmp_path, reference)
    assert folder.keys()[keys.PRE] == pre
    assert folder.ours().encode(TEXT) == reference.encode(TEXT).ids
    folder.check()
    assert caplog.messages == []


def test_deepseek_llms_own_cut_between_digits_is_kept(tmp_path, caplog):
    reference = library(patterns_in_llama_cpp("deepseek-llm"))
    reference.pre_tokenizer[5] = pre_tokenizers.Digits(individual_digits=True)
    folder = folder_with(tmp_path, reference)
    assert folder.keys()[keys.PRE] == "deepseek-llm"
    assert folder.ours().encode(TEXT) == reference.encode(TEXT).ids
    folder.check()
    (message,) = caplog.messages
    assert "llama.cpp will give other token ids" in message


def test_a_split_that_drops_text_is_not_taken_for_one_that_keeps_it(tmp_path):
    (pattern,) = patterns_in_llama_cpp("bloom")
    dropping = library([pattern])
    dropping.pre_tokenizer[0] = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    with pytest.raises(Error, match=r"Removed.* is not supported"):
        folder_with(tmp_path, dropping).keys()
