"""Gemma 4 and Qwen3.5, on stand-ins in their forms and with their published chat templates."""

import re
import unicodedata

import pytest

from ggufsmith.checkpoint.tokenizer.check import PROBE_TEXTS, probe_texts
from ggufsmith.checkpoint.tokenizer.source import read_source
from ggufsmith.container.weights import Weights
from ggufsmith.text import keys
from ggufsmith.text.modelfile import modelfile
from ggufsmith.text.splits import SPLITS
from support.releases import same_tokenizers
from support.tokenizer_folders import (
    CHATML,
    CORPUS,
    Folder,
    split_by,
    standard_keys,
    stock_ids,
    stock_stops,
    template,
    tokenizer_of,
    verified,
    written,
)

VISIBLE = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>']
GEMMA4_MARKERS = ["<turn|>", "<|tool_response>", "<|turn>", "<|think|>", "<|tool>", "<tool|>"]
TEXT = "|".join([CORPUS, *PROBE_TEXTS, "नमस्ते का", *("a" + "\n" * n for n in range(1, 35))])
TOOL = {"name": "heat", "description": "Heats iron", "parameters": {"type": "object"}}


def gemma4(path):
    """Only its markers are added tokens, and the chat template alone writes the BOS."""
    folder = Folder(path, "gemma").without("tokenizer.model").unset("add_bos_token")
    with folder.editing("tokenizer.json") as saved:
        saved["added_tokens"] = [token for token in saved["added_tokens"] if token["special"]]
        saved["post_processor"] = None
    folder.settings(added_tokens_decoder={}, chat_template=template("google-gemma-4-31B-it"))
    for marker in GEMMA4_MARKERS + VISIBLE:
        folder.add(marker, special=True)
    folder.unset("added_tokens_decoder")
    return folder.write("config.json", {"model_type": "gemma4_text", "eos_token_id": [1, 512, 513]})


def qwen35(path):
    """It declares Qwen2's class. A merge joins a letter to its vowel sign, which Qwen2 cuts off."""
    folder = Folder(path, "gpt2").set("tokenizer.json", normalizer={"type": "NFC"})
    with folder.editing("tokenizer.json") as saved:
        saved["pre_tokenizer"] = split_by(*SPLITS["qwen35"].patterns)
        vocab, merges = saved["model"]["vocab"], saved["model"]["merges"]
        vocab["ķà"] = vocab.pop("".join(merges[-1]))  # the last byte of क and the first of ा
        merges[-1] = ["ķ", "à"]
    folder.add("<|im_start|>", special=True).add("<|im_end|>", special=True)
    folder.add("<think>").add("</think>").add("<tool_call>").add("</tool_call>")
    folder.settings(tokenizer_class="Qwen2Tokenizer", chat_template=template("Qwen3.5-4B"))
    folder.settings(bos_token=None, eos_token="<|im_end|>")
    return folder.write("config.json", {"model_type": "qwen3_5", "eos_token_id": [513, 511]})


def qwen35_saved_as_qwen2(path):
    return qwen35(path).set("tokenizer.json", pre_tokenizer=split_by(*SPLITS["qwen2"].patterns))


def gemma4_with_older_tokenizer(path):
    return Folder(path, "gemma").set("config.json", model_type="gemma4_text")


@pytest.mark.parametrize("make", [gemma4, gemma4_with_older_tokenizer, qwen35])
def test_ids_and_text_equal_those_of_transformers(make, tmp_path):
    folder = make(tmp_path)
    metadata, reference = folder.keys(), folder.reference()
    ours, bos = tokenizer_of(metadata), [] if make is qwen35 else [reference.bos_token_id]
    for text in [*probe_texts(metadata), TEXT]:
        ids = reference.encode(text, add_special_tokens=False)
        assert ours.encode(text) == bos + ids, repr(text)
        assert ours.decode(ids) == reference.decode(ids)
    assert set(verified(folder, metadata).values()) == {(True, False)}


@pytest.mark.parametrize(
    ("make", "model", "pre"),
    [
        (gemma4, "gemma4", "gemma4"),
        (qwen35, "gpt2", "qwen35"),
        (qwen35_saved_as_qwen2, "gpt2", "qwen35"),
    ],
)
@same_tokenizers()
def test_stock_llama_cpp_gives_those_ids_too(make, model, pre, tmp_path, caplog):
    folder = make(tmp_path)
    metadata, reference = folder.keys(), folder.reference()
    assert (metadata[keys.MODEL], metadata[keys.PRE]) == (model, pre)
    assert caplog.messages == []
    text = unicodedata.normalize("NFC", TEXT) + "".join(reference.added_tokens_encoder)
    ids = stock_ids(folder.gguf(), text)
    assert ids == tokenizer_of(standard_keys(metadata)).encode(text)
    if make is gemma4:  # it takes a run of newlines whole, which no merge of this stand-in makes
        text = re.sub("\n+", "\n", text)
        assert stock_ids(folder.gguf(), text) == [2, *reference.encode(text)]
    else:
        assert ids == reference.encode(text)
        assert reference.convert_tokens_to_ids("ķà") in ids


def test_qwen3_5_verifies_without_a_tokenizer_json(tmp_path):
    """AutoTokenizer alone would make a vocabulary of the added tokens only."""
    folder = Folder(tmp_path, "opt").set("config.json", model_type="qwen3_5")
    assert verified(folder, folder.keys())["token ids"] == (True, False)


@pytest.mark.parametrize("declared", [None, "Qwen2Tokenizer", "TokenizersBackend"])
@same_tokenizers()
def test_each_model_type_gets_the_class_that_transformers_picks(declared, tmp_path):
    folder = qwen35(tmp_path).settings(tokenizer_class=declared)
    types = ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "gemma4", "gemma4_text"]
    for config in ({"model_type": type} for type in types + ["qwen3_5_text"] * bool(declared)):
        picked = read_source(folder.write("config.json", config).path, config).picked_class
        name = f"{picked}Tokenizer" if picked else "TokenizersBackend"
        assert name == type(folder.reference()).__name__, config


@pytest.mark.parametrize(
    ("make", "thought"),
    [(gemma4, "<|channel>thought\nHmm.\n<channel|>"), (qwen35, "<think>\nHmm.\n</think>\n\n")],
)
def test_prompts_equal_those_of_transformers(make, thought, tmp_path):
    folder = make(tmp_path)
    ours, reference = folder.ours(), folder.reference()
    call = {"id": "1", "type": "function", "function": {"name": "heat", "arguments": {"a": "b"}}}
    chat = [
        {"role": "system", "content": "Be brief. "},
        {"role": "user", "content": " Light the forge"},
        {"role": "assistant", "content": thought + "Done."},
        {"role": "user", "content": "Now the iron"},
        {"role": "assistant", "content": "", "reasoning_content": "Hot.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "900"},
    ]
    tools = [{"type": "function", "function": TOOL}]
    for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True, "tools": tools}):
        for messages in (chat[1:2], chat[:4], chat):
            wanted = reference.apply_chat_template(
                messages, add_generation_prompt=True, **variables
            )
            assert ours.encode_chat(messages, variables=variables) == wanted["input_ids"]
    assert "Hmm" not in ours.render_chat(chat)


def test_gemma_4_stops_and_prints_as_stock_llama_cpp_does(tmp_path):
    folder = gemma4(tmp_path)
    metadata = folder.keys()
    theirs = standard_keys(metadata) | {keys.ADD_BOS: False}
    del theirs[keys.EOT_ID], theirs[keys.EOM_ID]
    gguf = written(folder, theirs)
    assert tokenizer_of(theirs).stop_ids == stock_stops(gguf) == {1, 7, 512, 513}
    assert tokenizer_of(metadata).stop_ids == {1, 512, 513}  # 7 is Gemma 2's <end_of_turn>
    answer = "<|channel>thought\n鍛 🙂<channel|>" + "".join(VISIBLE)
    for tokenizer in (tokenizer_of(metadata), tokenizer_of(theirs)):
        assert tokenizer.encode("a") == stock_ids(gguf, "a")
        decoder = tokenizer.decoder()
        ids = tokenizer.encode(answer + "".join(GEMMA4_MARKERS))
        assert "".join(map(decoder.push, ids)) == answer
    typed = zip(metadata[keys.TOKENS], metadata[keys.TYPES], strict=True)
    visible = {token for token, type in typed if type == keys.TokenType.USER_DEFINED}
    assert visible == {*VISIBLE, "<|tool_response>"}


@pytest.mark.parametrize(
    ("make", "architecture", "renderer", "parser"),
    [(gemma4, "gemma4", "gemma4-large", "gemma4"), (qwen35, "qwen35moe", "qwen3.5", "qwen3.5")],
)
def test_the_modelfile_names_ollamas_own_code(make, architecture, renderer, parser, tmp_path):
    """Ollama 0.24 renders these names to the prompts of the published templates."""
    metadata = make(tmp_path).keys() | {"general.architecture": architecture}
    named = f"\nRENDERER {renderer}\nPARSER {parser}\n"
    assert named in modelfile("m.gguf", Weights("", metadata, {}))
    for other in ({keys.CHAT_TEMPLATE: CHATML}, {"general.architecture": "qwen3"}):
        assert "RENDERER" not in modelfile("m.gguf", Weights("", metadata | other, {}))
