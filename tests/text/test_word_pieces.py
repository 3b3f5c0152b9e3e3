"""WordPiece ids, against transformers and stock llama.cpp."""

import json
import random

import pytest

import ggufsmith
from ggufsmith.checkpoint.tokenizer.check import PROBE_TEXTS
from ggufsmith.convert import convert
from support import peers
from support.embedders import edit, embedder, minilm
from support.tiny import PROSE

ODD = [
    "a" * 100 + " " + "a" * 101,
    "a\0b\x0bc\x1cd\x7fe\x85f\u200bg\ufffdh\u00a0i\u2028j",
    "İSTANBUL ΟΔΟΣ Straße 한국어 हिन्दी ▁a a▁b ##ing",
    "[CLS][mask] [MASK]ing [unused1] CoViD19s <ent>a Singing",
    "".join(map(chr, range(128))),
]


def random_texts(count):
    rng = random.Random(0)
    ranges = [(32, 127), (32, 127), (0, 0x600), (0x2000, 0xD7FF), (0xE000, 0x30000)]
    return [
        "".join(chr(rng.randrange(*rng.choice(ranges))) for _ in range(12)) for _ in range(count)
    ]


def assert_same_ids(folder, texts):
    import transformers

    ours = ggufsmith.load_tokenizer(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text, ids in zip(texts, theirs(texts, verbose=False)["input_ids"], strict=True):
        assert ours.encode(text) == ids, text
    return ours


def test_a_real_vocabulary():
    ours = assert_same_ids(minilm(), [*PROBE_TEXTS, *ODD, PROSE.read_text(), *random_texts(2000)])
    assert ours.decode(ours.encode("Unaffable words"), skip_special=True) == "unaffable words"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": False},
        {"strip_accents": False},
        {"do_lower_case": False, "strip_accents": True},
    ],
)
@pytest.mark.parametrize("saved_as", ["BertTokenizer", "PreTrainedTokenizerFast"])
def test_settings_and_added_tokens(settings, saved_as, tmp_path):
    import transformers

    edit(embedder(tmp_path) / "tokenizer_config.json", **settings)
    lines = (tmp_path / "vocab.txt").read_text().splitlines(True)
    (tmp_path / "vocab.txt").write_text("".join(lines[:-3]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["covid19", "<ent>", "ing"])
    tokenizer.save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=saved_as)
    assert_same_ids(tmp_path, [*PROBE_TEXTS, *ODD])


def test_stock_gives_the_same_ids(tmp_path):
    """But for a word of over 100 characters, and for accents that are characters of their own."""
    (file,) = convert(minilm(), tmp_path, type="F16")
    text = "\n".join([PROSE.read_text(), *PROBE_TEXTS, ODD[3]]).replace("\u0301", "")
    (tmp_path / "text").write_text(text)
    command = "-m", file, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"
    printed = peers.run(peers.stock_tool("llama-tokenize"), *command)
    assert json.loads(printed) == ggufsmith.load_tokenizer(file).encode(text)
