"""What the model's type changes about its tokenizer, on stand-ins in the families' own forms."""

import pytest

from ggufsmith.arch.registry import architectures
from ggufsmith.checkpoint.general import general_keys
from ggufsmith.checkpoint.tokenizer.check import PROBE_TEXTS, probe_texts
from ggufsmith.checkpoint.tokenizer.source import read_source
from ggufsmith.text import keys
from support import peers
from support.releases import same_tokenizers
from support.tokenizer_folders import (
    CHATML,
    CORPUS,
    LLAMA3_PATTERN,
    Folder,
    checkpoint_of,
    split_by,
    standard_keys,
    stock_ids,
    stock_stops,
    template,
    tokenizer_of,
    verified,
    write_tekken,
    written,
)

TALK = [
    {"role": "user", "content": "  Light the forge"},
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": "Now the tongs"},
]
TYPES = [type for f in architectures() if f.is_causal and not f.own_code for type in f.model_types]
CONFIGS = [
    *({"model_type": type} for type in TYPES),
    {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}},
    {"model_type": "mistral3", "text_config": {"model_type": "llama"}},
]


@pytest.mark.parametrize("declared", [None, "GPT2Tokenizer", "PreTrainedTokenizerFast"])
@same_tokenizers()
def test_each_model_type_gets_the_class_that_transformers_picks(declared, tmp_path):
    folder = Folder(tmp_path, "gpt2").settings(tokenizer_class=declared)
    for config in CONFIGS:
        checkpoint = checkpoint_of(folder.write("config.json", config))
        picked = read_source(folder.path, checkpoint.config.values).picked_class
        name = f"{picked}Tokenizer" if picked else "TokenizersBackend"
        assert name == type(folder.reference()).__name__, config


def olmo2(path):
    folder = Folder(path, peers.GPT2).write("config.json", {"model_type": "olmo2"})
    folder.set("tokenizer.json", pre_tokenizer=split_by(LLAMA3_PATTERN, "Removed"))
    return folder.settings(tokenizer_class="GPT2Tokenizer")


def pythia(path):
    folder = Folder(path, "gpt2").set("config.json", model_type="gpt_neox")
    folder.add("<|padding|>", special=True).add("   ", normalized=True).add("  ", normalized=True)
    return folder.settings(tokenizer_class="GPTNeoXTokenizer")


def phi3(path):
    folder = Folder(path, "llama").add("<|endoftext|>", special=True)
    for marker in ("assistant", "system", "end", "user"):
        folder.add(f"<|{marker}|>", special=True, rstrip=True)
    chat_template = template("microsoft-Phi-3.5-mini-instruct")
    folder.settings(eos_token="<|endoftext|>", chat_template=chat_template, add_bos_token=False)
    folder.set("tokenizer.json", post_processor=None)
    return folder.write("config.json", {"model_type": "phi3", "eos_token_id": [512, 513, 515]})


def gpt_oss(path):
    """Its first release did not list <|call|> among its ends."""
    folder = Folder(path, "gpt2")
    for marker in ("return", "call", "end", "start", "channel", "message"):
        folder.add(f"<|{marker}|>", special=True)
    folder.settings(eos_token="<|return|>", chat_template=template("openai-gpt-oss-120b"))
    return folder.write("config.json", {"model_type": "gpt_oss", "eos_token_id": [512, 511]})


@pytest.mark.parametrize(
    "make",
    [
        olmo2,
        pythia,
        pytest.param(lambda p: pythia(p).resave(add_bos_token=True), marks=same_tokenizers()),
        phi3,
        lambda p: phi3(p).without("tokenizer.json"),
        lambda p: Folder(p, "llama").set("config.json", model_type="mixtral"),
        gpt_oss,
    ],
    ids=["olmo2", "pythia", "pythia, BOS", "phi3", "phi3, model file", "mixtral", "gpt-oss"],
)
def test_ids_and_prompts_equal_those_of_transformers(make, tmp_path):
    folder = make(tmp_path)
    metadata, reference = folder.keys(), folder.reference()
    ours = tokenizer_of(metadata)
    for text in [*probe_texts(metadata), CORPUS]:
        assert ours.encode(text) == reference.encode(text), repr(text)
    if reference.chat_template:
        expected = reference.apply_chat_template(TALK, add_generation_prompt=True)
        assert ours.encode_chat(TALK) == expected["input_ids"]


def test_without_a_tokenizer_json_the_declared_class_gives_the_steps(tmp_path):
    folder = Folder(tmp_path, "opt").settings(tokenizer_class="GPT2Tokenizer")
    wanted = folder.reference().encode(CORPUS)
    folder.set("config.json", model_type="granite")
    assert folder.ours().encode(CORPUS) == wanted
    assert verified(folder, folder.keys())["token ids"] == (True, False)


@pytest.mark.parametrize(
    ("name", "chatml", "written_name"),
    [
        ("tuned", False, "tuned (Phi-3)"),
        ("my-phi3", False, "my-phi3"),
        ("my-phi3", True, "my-phi 3"),
    ],
)
def test_the_name_makes_llama_cpp_strip_as_transformers_does(name, chatml, written_name, tmp_path):
    folder = phi3(tmp_path)
    if chatml:
        folder.add("<|im_start|>").add("<|im_end|>").settings(chat_template=CHATML)
    metadata, reference = folder.keys(), folder.reference()
    metadata |= general_keys(checkpoint_of(folder, name), {}, metadata[keys.TOKENS])
    assert metadata["general.name"] == written_name
    prompt = reference.apply_chat_template(TALK, add_generation_prompt=True, tokenize=False)
    assert stock_ids(written(folder, metadata), prompt) == reference.encode(prompt)
    assert tokenizer_of(standard_keys(metadata)).encode(prompt) == reference.encode(prompt)


def test_phi_3_from_llama_cpps_converter(tmp_path):
    folder = phi3(tmp_path)
    theirs = standard_keys(folder.keys()) | {"general.name": "Phi 3.5"}
    del theirs[keys.EOT_ID], theirs[keys.EOM_ID]
    assert tokenizer_of(theirs).stop_ids == stock_stops(written(folder, theirs)) == {2, 512, 515}
    assert verified(folder, theirs)["vocabulary"] == (True, True)


@pytest.mark.parametrize("last", ["<|return|>", "<|end|>"])
def test_gpt_oss_goes_on_after_its_reasoning(last, tmp_path, caplog):
    folder = gpt_oss(tmp_path)
    folder.settings(chat_template=template("openai-gpt-oss-120b").replace("<|return|>", last))
    ours, theirs = folder.ours(), tokenizer_of(standard_keys(folder.keys()))
    assert ours.stop_ids == theirs.stop_ids == stock_stops(folder.gguf()) == {511, 512, 513}
    assert caplog.messages == []


def test_gemma_3_converts_without_a_word_of_its_image_token(tmp_path, caplog):
    folder = Folder(tmp_path, "gemma").add("<image_soft_token>", special=True)
    folder.settings(image_token="<image_soft_token>").set("config.json", model_type="gemma3_text")
    folder.write("chat_template.json", {"chat_template": folder.reference().chat_template})
    wanted = folder.reference().apply_chat_template(TALK, add_generation_prompt=True)["input_ids"]
    folder.unset("chat_template").rows = 512
    folder.check()
    assert caplog.messages == []
    assert folder.ours().encode_chat(TALK) == wanted
    assert verified(folder, folder.keys())["chat template"] == (True, False)


def test_rows_that_only_round_the_embedding_up_get_no_warning(tmp_path, caplog):
    folder = Folder(tmp_path, peers.GPT2)
    folder.rows = 50_304
    assert len(folder.keys()[keys.TOKENS]) == folder.rows
    assert caplog.messages == []
    folder.write("generation_config.json", {"eos_token_id": [50_256, 50_257]}).keys()
    assert "stop at id 50257, which no tokenizer file names" in caplog.text


@pytest.mark.parametrize("fix", [None, True, False])
def test_a_mistral_vocabulary_gets_its_own_split_back(fix, tmp_path, caplog):
    folder = Folder(tmp_path, "llama").set("config.json", model_type="mistral")
    write_tekken(folder.path)
    text = " ".join([*PROBE_TEXTS, "theName 1234234"])
    right = folder.reference().encode(text)
    folder.resave().without("tekken.json").settings(fix_mistral_regex=fix)
    wrong = folder.set("tokenizer.json", pre_tokenizer=split_by(LLAMA3_PATTERN)).reference()
    assert wrong.encode(text) != right
    assert folder.ours().encode(text) == (wrong.encode(text) if fix is False else right)
    assert ("a known mistake" in caplog.text) == (fix is None)
    assert verified(folder, folder.keys())["token ids"] == (True, False)
