"""`upgrade` on a GGUF file: outdated keys, and keys that its user changes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import ggufsmith
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.writer import write_gguf
from ggufsmith.convert import upgrade
from support import peers
from support.command import attempt, refusal, succeed
from support.edits import converted, same_model
from support.skeleton import skeleton
from support.tiny import FIXTURES, IDS, tiny

TEMPLATE = "{% for m in messages %}\n[{{ m.content }}]{% endfor %}"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new.gguf"


def without(path, folder, *endings):
    weights = read_gguf(path)
    kept = {key: value for key, value in weights.metadata.items() if not key.endswith(endings)}
    assert len(kept) == len(weights.metadata) - len(endings)
    write_gguf(folder / "old.gguf", replace(weights, metadata=kept))
    return folder / "old.gguf"


def test_a_current_file_stays_as_it_is(new):
    current = tiny().gguf("Q4_0")
    outcome = attempt("upgrade", current, "-o", new)
    assert (outcome.status, outcome.err) == (0, "")
    assert new.read_bytes() == tiny().gguf("Q4_0").read_bytes()


def test_an_early_gemma2_file_gets_its_keys(tmp_path, new):
    published = {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "sliding_window": 4096,
    }
    current = tiny("gemma2", **published).gguf()
    old = without(current, tmp_path, *published, "add_space_prefix")
    assert "adding gemma2.attn_logit_softcapping = 50.0" in attempt("upgrade", old, "-o", new).err
    assert same_model(new, current)


@pytest.mark.parametrize(("name", "pre"), [("gpt2", "gpt-2"), ("qwen2", "qwen2")])
def test_a_missing_pre_tokenizer_is_filled_in_with_a_notice(tmp_path, new, name, pre):
    old = without(tiny(name).gguf(), tmp_path, "ggml.pre")
    assert f"assuming {pre}" in attempt("upgrade", old, "-o", new).err
    assert same_model(new, tiny(name).gguf())


def test_a_pre_tokenizer_that_could_only_be_guessed_stays_unset(tmp_path, new):
    folder = tiny().copy(tmp_path / "model")
    shutil.copytree(FIXTURES / "tokenizers" / "gpt2", folder, dirs_exist_ok=True)
    old = without(converted(folder), tmp_path, "ggml.pre")
    assert "leaving tokenizer.ggml.pre unset" in attempt("upgrade", old, "-o", new).err
    assert "tokenizer.ggml.pre" not in read_gguf(new).metadata


def test_a_tokenizer_is_taken_from_a_checkpoint(tmp_path, new):
    old = without(tiny().gguf(), tmp_path, "scores", "token_type")
    succeed("upgrade", old, "-o", new, "--tokenizer", tiny().folder)
    assert same_model(new, tiny().gguf())
    with pytest.raises(ggufsmith.Error, match="most of its tokens"):
        upgrade(old, tmp_path / "other.gguf", tokenizer=tiny("gpt2").folder)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("general.name=1984", "1984"),
        ("general.url=a=b", "a=b"),
        ("general.version=1.0", "1.0"),
        ("general.sampling.temp=1", np.float32(1)),
        ("llama.context_length=8192", np.uint32(8192)),
        ("llama.rope.freq_base=500000", np.float32(500000)),
        ("llama.rope.scaling.factor=4", np.float32(4)),
        ("llama.rope.scaling.attn_factor=1", np.float32(1)),
        ("phi3.rope.scaling.factor=4", np.float32(4)),
        ("tokenizer.ggml.add_bos_token=False", False),
        ("my.number=-3", np.int32(-3)),
        ('general.tags=["a", "b"]', ["a", "b"]),
    ],
)
def test_a_key_is_set_in_the_type_that_llama_cpp_wants(new, setting, value):
    succeed("upgrade", tiny().gguf(), "-o", new, "--set", setting)
    found = read_gguf(new).metadata[setting.partition("=")[0]]
    assert (type(found), found) == (type(value), value)
    assert new.read_bytes()[-500_000:] == tiny().gguf().read_bytes()[-500_000:]
    assert peers.stock_logits(new, IDS[:2]).shape == (2, 512)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--set=llama.context_length=long", "uint32"),
        ("--set=llama.context_length=-1", "uint32"),
        ("--set=llama.context_length=1.5", "uint32"),
        ("--set=llama.rope.freq_base=1e99", "float32"),
        ("--epsilon=nan", "float32"),
        ("--set=llama.block_count=3", "blk.2.attn_norm.weight is missing"),
        ("--set=llama.rope.dimension_count=8", "rotates 8 of 16"),
        ("--set=tokenizer.ggml.eos_token_id=512", "0 to 511"),
        ("--set=tokenizer.ggml.scores=0", "list of float32"),
        ("--set=tokenizer.ggml.scores=[0]", "512 numbers"),
        ("--set=general.alignment=3", "cannot be changed"),
        ("--set=general.name", "KEY=VALUE"),
        ("--remove=general.nmae", "has no key"),
        ("--remove=tokenizer.ggml.tokens", "token"),
        ("--set=tokenizer.ggml.model=foo", "foo"),
        ("--set=tokenizer.chat_template={% if", "chat template failed"),
    ],
)
def test_a_change_that_would_break_the_file_is_refused(new, option, cause):
    assert cause in refusal("upgrade", tiny().gguf(), "-o", new, option)
    assert not new.exists()


@pytest.mark.parametrize(
    "options",
    [
        "--set llama.block_count=1",
        "--set llama.rope.dimension_count=8",
        "--context 99 --set tokenizer.ggml.model=foo",
        "--remove llama.embedding_length",
    ],
)
def test_a_refusal_blames_the_change_and_not_the_file(new, options):
    said = refusal("upgrade", tiny().gguf(), "-o", new, *options.split())
    assert said.startswith(f"error: {options} would break {tiny().gguf()}: ")
    assert said.endswith("; correct that, or leave it out")


def test_keys_of_an_architecture_that_we_do_not_run(tmp_path, new):
    skeleton(tmp_path / "old.gguf", "falcon")
    upgrade(tmp_path / "old.gguf", new, context=99, keys={"falcon.block_count": None})
    assert read_gguf(new).metadata["falcon.context_length"] == 99
    assert "falcon.block_count" not in read_gguf(new).metadata


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jinja", TEMPLATE), ("a.json", json.dumps({"chat_template": TEMPLATE}))],
)
def test_a_template_is_replaced_in_place(tmp_path, new, name, content):
    new.write_bytes(tiny().gguf().read_bytes())
    (tmp_path / name).write_text(content, "utf-8-sig", newline="\r\n")
    arguments = "upgrade", new, "-o", new, "--chat-template", tmp_path / name
    assert "already exists" in refusal(*arguments)
    succeed(*arguments, "--force")
    assert ggufsmith.load_tokenizer(new).render_chat([{"role": "user", "content": "Hi"}]) == "[Hi]"
    assert new.read_bytes()[-500_000:] == tiny().gguf().read_bytes()[-500_000:]


def test_a_template_that_does_not_render_is_refused(tmp_path, new):
    (path := tmp_path / "a.jinja").write_text("{% for m in messages %}")
    assert "a.jinja" in refusal("upgrade", tiny().gguf(), "-o", new, "--chat-template", path)


def test_a_file_is_split_and_joined_again(tmp_path, new):
    shards = upgrade(tiny().gguf(), tmp_path / "m.gguf", split_max_size="200kB")
    assert len(shards) == 3
    assert upgrade(shards[1], new)[0].read_bytes() == tiny().gguf().read_bytes()


def test_the_stop_tokens_follow_a_new_template_and_a_new_end_token(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<unk>{% endfor %}"
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.eos_token_id": 5}
    (path,) = upgrade(tiny().gguf(), f"{tmp_path}/folder/", keys=keys)
    assert path == tmp_path / "folder" / "F32.gguf"
    assert ggufsmith.load_tokenizer(path).stop_ids == {0, 5}


def test_the_output_may_be_a_folder(tmp_path):
    (tmp_path / "old").mkdir()
    for folder in ("new/", "old"):
        succeed("upgrade", tiny().gguf(), "-o", f"{tmp_path}/{folder}")
        assert (tmp_path / folder / "F32.gguf").is_file()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("number", [5_000_000_000, 2.0**70])
def test_a_number_beyond_32_bits_stays_a_number(new, number):
    succeed("upgrade", tiny().gguf(), "-o", new, "--set", f"my.count={number}")
    assert read_gguf(new).metadata["my.count"] == number


def test_half_a_surrogate_pair_is_refused(new):
    assert "not Unicode" in refusal("upgrade", tiny().gguf(), "-o", new, "--set", r'a=["\ud800"]')


@pytest.mark.parametrize(
    "setting",
    [
        "llama.context_length=true",
        "llama.rope.freq_base=1e-60",
        "general.tags=chat",
        "general.sampling.temp=warm",
        "general.sampling.top_k=[1, 2]",
        "tokenizer.ggml.add_bos_token=2",
    ],
)
def test_a_value_of_another_type_is_never_stored_as_something_else(new, setting):
    assert "does not fit" in refusal("upgrade", tiny().gguf(), "-o", new, "--set", setting)


def test_bytes_that_are_not_utf8_are_refused(new):
    assert "not Unicode" in refusal("upgrade", tiny().gguf(), "-o", new, "--set", "a=\udcff")
