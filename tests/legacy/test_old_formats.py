"""Files from before GGUF, against transformers, llama.cpp's converter and ctransformers."""

import json
import struct
import sys

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Weights
from ggufsmith.convert import upgrade
from ggufsmith.legacy.old_file import OldFile
from ggufsmith.legacy.vocabularies import byte_level_keys, sentencepiece_keys
from ggufsmith.text.tokenizer import Tokenizer
from support import peers
from support.command import attempt, refusal, succeed
from support.edits import same_model
from support.measures import mean_kl
from support.old_formats import PREAMBLES, llama_pieces, old_gptj, old_llama, printed
from support.tiny import FIXTURES, IDS, tiny

PROSE = (FIXTURES / "prose.txt").read_text()[:1500] + " naïve  🙂"
BYTE_OF = {symbol: byte for byte, symbol in gguf.vocab.bytes_to_unicode().items()}
# That script hands its writer unsigned bytes, which the writer has since come to count otherwise.
MENDED = """
import gguf, runpy, sys
add = gguf.GGUFWriter.add_tensor
gguf.GGUFWriter.add_tensor = lambda self, name, data, **kw: add(self, name, data.view("i1"), **kw)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def state_of(model):
    return {name: tensor.numpy() for name, tensor in model.model.state_dict().items()}


def llama_file(folder, format="ggjt3", type="F32", model=None, state=None):
    model = model or tiny()
    data = old_llama(model.config, state or state_of(model), llama_pieces(), format, type)
    (folder / "old.bin").write_bytes(data)
    return folder / "old.bin"


def gptj_file(folder, type="F32", blocks=2, state=None):
    saved = json.loads((tiny("gptj").folder / "tokenizer.json").read_text())
    ids = saved["model"]["vocab"] | {t["content"]: t["id"] for t in saved["added_tokens"]}
    tokens = [bytes(BYTE_OF.get(c, 32) for c in token) for token in sorted(ids, key=ids.get)]
    data = old_gptj(tiny("gptj").config, state or state_of(tiny("gptj")), tokens, type, blocks)
    (folder / "old.bin").write_bytes(data)
    return folder / "old.bin"


def logits(path):
    with ggufsmith.load(path, backend="numpy") as model:
        return model.logits(IDS)


@pytest.mark.parametrize("format", PREAMBLES)
def test_llama_in_each_format_needs_no_flag_for_its_kv_heads(tmp_path, format):
    new = tmp_path / "new.gguf"
    outcome = attempt("upgrade", llama_file(tmp_path, format), "-o", new, "--rope-base", 1000)
    assert "assuming Llama 2's: --context 4096 --epsilon 1e-05\n" in outcome.err
    assert read_gguf(new).metadata["llama.attention.head_count_kv"] == 2
    assert mean_kl(tiny().logits(), logits(new)) < 1e-6
    assert mean_kl(tiny().logits(), peers.stock_logits(new, IDS)) < 1e-4
    expected = ggufsmith.load_tokenizer(tiny().gguf()).encode(PROSE)
    assert ggufsmith.load_tokenizer(new).encode(PROSE) == expected


def test_the_defaults_follow_the_files_age_and_can_be_overridden(tmp_path, caplog):
    old = llama_file(tmp_path, "ggmf", model=tiny(num_key_value_heads=4))
    keys = "llama.context_length", "llama.attention.layer_norm_rms_epsilon"
    metadata = read_gguf(upgrade(old, tmp_path / "a.gguf")[0]).metadata
    assert [metadata[key] for key in keys] == [2048, np.float32(1e-6)]
    assert "LLaMA 1" in caplog.text
    metadata = read_gguf(upgrade(old, tmp_path / "b.gguf", context=99, epsilon=0.5)[0]).metadata
    assert [metadata[key] for key in keys] == [99, 0.5]


def test_llama_cpps_converter_makes_the_same_model(tmp_path):
    old, theirs = llama_file(tmp_path, type="Q4_0"), tmp_path / "theirs.gguf"
    script = peers.source() / "convert_llama_ggml_to_gguf.py"
    flags = "--gqa", 2, "--eps", "1e-5", "-c", 4096
    peers.run(sys.executable, "-c", MENDED, script, "-i", old, "-o", theirs, *flags)
    ours, theirs = read_gguf(upgrade(old, tmp_path / "ours.gguf")[0]), read_gguf(theirs)
    for key in theirs.metadata.keys() - {"general.name", "general.description"}:
        assert np.array_equal(ours.metadata[key], theirs.metadata[key]), key
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in theirs.tensors.items():
        assert np.array_equal(ours.tensors[name].stored(), tensor.stored()), name


@pytest.mark.parametrize(
    ("format", "type", "valid"),
    [
        ("ggml", "Q4_0", False),
        ("ggjt1", "Q5_0", False),
        ("ggjt2", "Q8_0", False),
        ("ggjt2", "Q5_1", True),
    ],
)
def test_obsolete_blocks_are_refused_by_name(tmp_path, format, type, valid):
    outcome = attempt("upgrade", llama_file(tmp_path, format, type), "-o", tmp_path / "new.gguf")
    assert (f"is {type} in a block layout that was given up" in outcome.err) != valid
    assert (tmp_path / "new.gguf").exists() == valid


def test_a_removed_type_is_refused_by_name(tmp_path):
    old = llama_file(tmp_path, "ggjt1", "F16")
    entry = struct.pack("<2I", 2, len("tok_embeddings.weight"))
    old.write_bytes(old.read_bytes().replace(entry + b"\1", entry + b"\4", 1))
    assert "is Q4_2" in refusal("upgrade", old, "-o", tmp_path / "new.gguf")


def test_what_is_not_a_whole_model_is_refused(tmp_path):
    state = state_of(tiny())
    embedding = "model.embed_tokens.weight"
    for changed, cause in [
        (state | {embedding: state[embedding][:, :32]}, "one part of a model"),
        (
            {name: t for name, t in state.items() if "norm" not in name},
            "attn_norm.weight is missing",
        ),
        (state | {"extra": state[embedding]}, "extra is no part"),
        ({"wte": state[embedding]}, "only Llama's and GPT-J's"),
    ]:
        outcome = attempt("upgrade", llama_file(tmp_path, state=changed), "-o", tmp_path / "a.gguf")
        assert cause in outcome.err.splitlines()[-1]
        assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize("layout", ["stock", "native"])
def test_gptj_is_the_file_that_its_checkpoint_gives(tmp_path, layout):
    old, new = gptj_file(tmp_path), tmp_path / "new.gguf"
    succeed("upgrade", old, "-o", new, "--layout", layout, "--tokenizer", tiny("gptj").folder)
    assert same_model(new, tiny("gptj").gguf(layout=layout))


@pytest.mark.parametrize(("type", "limit"), [("F16", 1e-4), ("Q5_0", 2e-3)])
def test_gptj_computes_what_ctransformers_does_with_the_old_file(tmp_path, type, limit):
    """The limits allow for its F16 GELU table, and for the 8-bit activations of its Q5_0."""
    from ctransformers import LLM

    old = gptj_file(tmp_path, type)
    model, expected = LLM(str(old), "gptj"), []
    for id in IDS:
        model.eval([id], threads=1)
        expected.append(list(model.logits))
    (new,) = upgrade(old, tmp_path / "new.gguf")
    assert mean_kl(expected, logits(new)) < limit
    assert mean_kl(expected, peers.stock_logits(new, IDS)) < limit
    reference = ggufsmith.load_tokenizer(tiny("gptj").gguf())
    assert ggufsmith.load_tokenizer(new).encode(PROSE) == reference.encode(PROSE)


def test_gptjs_obsolete_forms_are_refused(tmp_path):
    arguments = "-o", tmp_path / "new.gguf"
    assert "Q4_0 in a block" in refusal(
        "upgrade", gptj_file(tmp_path, "Q4_0", blocks=1), *arguments
    )
    state = {n: t.T if "fc_in" in n else t for n, t in state_of(tiny("gptj")).items()}
    assert "transposed" in refusal("upgrade", gptj_file(tmp_path, state=state), *arguments)


def real_vocabulary(name):
    return read_gguf(peers.source() / "models" / f"ggml-vocab-{name}.gguf").metadata


def test_gpt2s_merges_are_rebuilt_exactly():
    real = real_vocabulary("gpt-2")
    tokens = [bytes(map(BYTE_OF.get, token)) for token in real["tokenizer.ggml.tokens"]]
    rebuilt = byte_level_keys(OldFile("", "", True, (), 0, [*tokens, b"<|extratoken_1|>"], [], {}))
    assert rebuilt["tokenizer.ggml.merges"] == real["tokenizer.ggml.merges"]
    assert list(rebuilt["tokenizer.ggml.token_type"][-3:]) == [1, 3, 4]


def test_llamas_scores_are_rebuilt_well_enough_for_llama_cpps_test_texts():
    real = real_vocabulary("llama-spm")
    tokens = list(map(printed, real["tokenizer.ggml.tokens"], real["tokenizer.ggml.token_type"]))
    rebuilt = sentencepiece_keys(OldFile("", "", False, (), 0, tokens, [], {}))
    assert rebuilt["tokenizer.ggml.tokens"] == real["tokenizer.ggml.tokens"]
    tokenizer, vectors = Tokenizer(Weights("", rebuilt, {})), peers.source() / "models"
    texts = (
        (vectors / "ggml-vocab-llama-spm.gguf.inp")
        .read_bytes()
        .decode()
        .split("\n__ggml_vocab_test__\n")
    )
    lines = (vectors / "ggml-vocab-llama-spm.gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        assert tokenizer.encode(text, add_special=False) == list(map(int, line.split()))


def test_another_models_tokenizer_is_refused(tmp_path):
    old, new = llama_file(tmp_path), tmp_path / "new.gguf"
    assert "most of its tokens" in refusal(
        "upgrade", old, "-o", new, "--tokenizer", tiny("gpt2").folder
    )
    succeed("upgrade", old, "-o", new, "--tokenizer", tiny().folder)
