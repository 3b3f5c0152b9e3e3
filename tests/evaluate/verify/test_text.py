"""The checks of vocabulary, token ids and chat template, on our files and on other tools'."""

import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Weights
from ggufsmith.errors import Error
from ggufsmith.evaluate.verify import releases
from ggufsmith.evaluate.verify.text import check_text
from ggufsmith.evaluate.verify.tokenizer import load_tokenizer
from ggufsmith.text import keys
from support import peers
from support.tiny import tiny
from support.tokenizer_folders import CORPUS, FIXTURES, Folder, standard_keys, write_tekken


def reference_of(folder):
    config = SimpleNamespace(values=folder.read("config.json"))
    return load_tokenizer(SimpleNamespace(tokenizer_folder=folder.path, config=config, source=""))


def checker(folder):
    """From a file's keys to its checks, by name."""
    expected, reference = Weights("checkpoint", folder.keys(), {}), reference_of(folder)

    def check(metadata):
        checks = check_text(Weights("file", metadata, {}), expected, reference, CORPUS)
        return {check.name: check for check in checks}

    return check


def failures(checks):
    return [name for name, check in checks.items() if not check.passed]


def test_llama_cpps_conversion_passes_with_an_example_of_what_its_keys_lack(tmp_path):
    converter, path = peers.source() / "convert_hf_to_gguf.py", tmp_path / "theirs.gguf"
    peers.run(sys.executable, converter, tiny().folder, "--vocab-only", "--outfile", path)
    checks = checker(Folder(tmp_path, "llama"))(read_gguf(path).metadata)
    assert failures(checks) == []
    assert checks["token ids"].warning
    assert checks["token ids"].detail.startswith("'<s>user' gets")


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("smollm2"), peers.SMOLLM2)
    return folder.keys(), checker(folder)


def test_the_split_of_tokenizer_json_is_a_warning_in_another_tools_file_only(smollm2):
    metadata, check = smollm2
    theirs = check(standard_keys(metadata))["token ids"]
    assert (theirs.passed, theirs.warning) == (True, True)
    assert "splits text as the checkpoint's own file does" in theirs.detail
    assert failures(check(standard_keys(metadata) | {keys.OWN_VERSION: 1})) == ["token ids"]


@pytest.mark.parametrize("change", [{keys.PRE: "llama-bpe"}, {keys.ADD_BOS: True}], ids=str)
def test_a_wrong_split_or_bos_fails(smollm2, change):
    metadata, check = smollm2
    assert failures(check(standard_keys(metadata) | change)) == ["token ids"]


def test_a_wrong_split_is_found_where_only_a_rare_token_shows_it(tmp_path):
    folder, split = Folder(tmp_path, "gpt2"), {keys.PRE: "smollm"}
    with folder.editing("tokenizer.json") as saved:
        model = saved["model"]
        model["merges"] = [m for m in model["merges"] if re.fullmatch("Ġ?[a-z]+", "".join(m))]
    unseen = checker(folder)(standard_keys(folder.keys()) | split)["token ids"]
    assert (unseen.passed, unseen.warning) == (True, True)
    with folder.editing("tokenizer.json") as saved:
        model = saved["model"]
        model["vocab"]["77"] = model["vocab"].pop("".join(model["merges"].pop()))
        model["merges"].append(["7", "7"])
    seen = checker(folder)(standard_keys(folder.keys()) | split)["token ids"]
    assert not seen.passed
    assert seen.detail.startswith("'77' gets")


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({keys.SCORES: np.full(512, -1000, np.float32)}, ["token ids"]),
        ({keys.ADD_SPACE_PREFIX: False}, ["token ids"]),
        ({keys.ADD_BOS: False}, ["token ids"]),
        ({keys.NAMED_IDS["eos_token"]: 0}, ["vocabulary", "token ids", "chat template"]),
    ],
    ids=["scores", "prefix", "bos", "eos"],
)
def test_what_standard_keys_could_say_is_not_excused(change, failed, tmp_path):
    folder = Folder(tmp_path, "llama")
    checks = checker(folder)(standard_keys(folder.keys()) | change)
    assert failures(checks) == failed
    assert ("give merges no order" in checks["token ids"].detail) == (keys.SCORES in change)


def test_the_scores_of_a_sentencepiece_file_are_sound_too(tmp_path):
    folder = Folder(tmp_path, "llama")
    with folder.editing("tokenizer.json") as saved:
        saved["model"]["merges"].reverse()
    theirs = standard_keys(Folder(tmp_path / "model", "llama").without("tokenizer.json").keys())
    assert checker(folder)(theirs)["token ids"].warning
    assert failures(checker(folder.without("tokenizer.model"))(theirs)) == ["token ids"]


@pytest.mark.parametrize(("token", "failed"), [("<unused0>", []), ("<table>", ["vocabulary"])])
def test_only_a_marker_may_have_become_a_control_token(token, failed, tmp_path):
    folder = Folder(tmp_path, "gemma")
    metadata = standard_keys(folder.keys())
    metadata[keys.TYPES][metadata[keys.TOKENS].index(token)] = keys.TokenType.CONTROL
    assert failures(checker(folder)(metadata)) == failed


def tekken(path, **options):
    folder = Folder(path, "llama").set("config.json", model_type="mistral")
    write_tekken(folder.path, **options)
    return folder.write("chat_template.jinja", "{{ bos_token }}[INST]{{ messages[0].content }}")


def with_a_stale_sentencepiece_file(path):
    folder = Folder(path, "opt")
    shutil.copy(FIXTURES / "llama/tokenizer.model", folder.path)
    return folder


MENDED = {
    "tekken": tekken,
    "old tekken": lambda p: tekken(p, markers=None, version="v3"),
    "stale file": with_a_stale_sentencepiece_file,
    "stale list": lambda p: Folder(p, "llama").resave().write("added_tokens.json", {"<pad>": 300}),
    "eos left on": lambda p: Folder(p, "llama").resave(add_eos_token=True),
    "special tokens as text": lambda p: Folder(p, "llama").settings(split_special_tokens=True),
    "qwen2 with its file's split": lambda p: (
        Folder(p, "gpt2")
        .set("config.json", model_type="qwen2")
        .settings(tokenizer_class="PreTrainedTokenizerFast")
    ),
    "steps of the other kind": lambda p: (
        Folder(p, "llama").resave("GPT2Tokenizer").settings(tokenizer_class="LlamaTokenizer")
    ),
}


@pytest.mark.parametrize("name", MENDED)
def test_our_keys_pass_for_a_mended_tokenizer(name, tmp_path):
    folder = MENDED[name](tmp_path)
    checks = checker(folder)(folder.keys())
    assert [(check.passed, check.warning) for check in checks.values()] == [(True, False)] * 3


def test_an_early_transformers_is_given_the_class_or_is_refused_by_name(tmp_path, monkeypatch):
    """5.0.0's AutoTokenizer passes over a Llama checkpoint's class, and misreads tekken.json."""
    folder, module = Folder(tmp_path, "llama"), sys.modules[load_tokenizer.__module__]
    early = SimpleNamespace(
        AutoTokenizer=transformers.TokenizersBackend,
        LlamaTokenizer=transformers.LlamaTokenizer,
    )
    monkeypatch.setattr(module, "transformers", early)
    monkeypatch.setattr(releases, "version", lambda _: "5.0.0")
    assert failures(checker(folder)(folder.keys())) == []
    with pytest.raises(Error, match=r"tekken\.json: .*ers 5\.0\.0, .*'transformers>=5\.27'"):
        reference_of(tekken(tmp_path / "mistral"))


def test_ids_that_an_early_transformers_alone_gives_fail_no_file(tmp_path, monkeypatch):
    folder = Folder(tmp_path, "llama")
    sound, reference = Weights("checkpoint", folder.keys(), {}), reference_of(folder)
    damaged = Weights("file", folder.keys() | {keys.ADD_BOS: False}, {})
    monkeypatch.setattr(releases, "version", lambda _: "5.0.0")
    assert not all(check.passed for check in check_text(damaged, sound, reference, CORPUS))
    reference.add_bos_token = False
    with pytest.raises(Error, match=r"5\.0\.0, which tokenizes otherwise.*; run pip install"):
        list(check_text(sound, sound, reference, CORPUS))
    monkeypatch.setattr(releases, "version", lambda _: "5.27.0")
    assert not all(check.passed for check in check_text(sound, sound, reference, CORPUS))
