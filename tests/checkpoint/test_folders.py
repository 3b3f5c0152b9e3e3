"""What training scripts, merge tools, downloads and editors do to a checkpoint."""

import json
import re

import pytest
import torch
import transformers

import ggufsmith
from ggufsmith.container.reader import read_gguf
from support.adapters import distance
from support.command import attempt, refusal
from support.edits import converted, load_state, same_model, save_state, with_state, without_weights
from support.measures import mean_kl
from support.tiny import IDS, tiny, transformers_logits

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9976578928\n"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "llama"


@pytest.fixture
def state():
    return load_state(tiny().folder)


@pytest.fixture
def sharded(folder):
    tiny().model.save_pretrained(without_weights(tiny(), folder), max_shard_size="200KB")
    assert len(list(folder.glob("model-*.safetensors"))) == 3
    return folder


def refused(folder):
    line = refusal("convert", folder, "-o", folder.parent / "out.gguf")
    assert not (folder.parent / "out.gguf").exists()
    return line


def distance_from_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with ggufsmith.load(converted(folder), backend="numpy") as ours:
        return mean_kl(transformers_logits(model, IDS), ours.logits(IDS))


def test_shards_with_or_without_their_index(sharded):
    assert same_model(converted(sharded), tiny().gguf())
    (sharded / "model.safetensors.index.json").unlink()
    assert same_model(converted(sharded), tiny().gguf())
    (sharded / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors is missing" in refused(sharded)


def test_files_of_an_earlier_save_are_passed_over(sharded, state):
    save_state({EMBEDDING: state[HEAD]}, sharded / "model-00001-of-00002.safetensors")
    (sharded / "pytorch_model.bin").write_text(POINTER)
    assert same_model(converted(sharded), tiny().gguf())
    (sharded / "model.safetensors.index.json").unlink()
    (sharded / "pytorch_model.bin").unlink()
    assert "cannot tell which" in refused(sharded)


def test_a_single_file_beside_shards_wins_with_a_notice(sharded, state, caplog):
    save_state(state | {HEAD: 2 * state[HEAD]}, sharded / "model.safetensors")
    assert distance_from_transformers(sharded) < 1e-6
    assert "has both model.safetensors and shards" in caplog.text


@pytest.mark.parametrize(
    "name", ["../a.safetensors", "/a.safetensors", "b/../../a", "..\\a", "\0", ""]
)
def test_an_index_cannot_leave_the_folder(sharded, state, name):
    save_state(state, sharded.parent / "a.safetensors")
    index = {"weight_map": dict.fromkeys(state, name)}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside its folder" in refused(sharded)


def test_a_variants_name_is_found(folder):
    (tiny().copy(folder) / "model.safetensors").rename(folder / "model.fp32.safetensors")
    assert same_model(converted(folder), tiny().gguf())


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "module."),
        ("^", "_orig_mod.module."),
        ("^", "base_model.model."),
        (r"^model\.", ""),
        (r"^model\.", "model.model."),
        (r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_wrappers_leave_the_names(folder, state, pattern, replacement):
    renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    assert same_model(converted(with_state(tiny(), folder, renamed)), tiny().gguf())


def test_two_names_for_one_tensor_must_agree(folder, state):
    with_state(tiny(), folder, state | {"module." + HEAD: state[HEAD]})
    assert same_model(converted(folder), tiny().gguf())
    with_state(tiny(), folder, state | {"embed_tokens.weight": state[HEAD]})
    assert "two different versions" in refused(folder)


def test_buffers_and_training_heads_are_dropped(folder, state, caplog):
    attention = "model.layers.0.self_attn."
    state[attention + "rotary_emb.inv_freq"] = torch.ones(8)
    state[attention + "rotary_emb.cos_cached"] = torch.ones(1, 1, 4, 16)
    state[attention + "q_proj.bias"] = torch.zeros(64)
    state["v_head.summary.weight"] = torch.ones(1, 64)
    assert same_model(converted(with_state(tiny(), folder, state)), tiny().gguf())
    assert "leaving out v_head.summary.weight" in caplog.text


def test_a_tensor_that_nothing_claims_is_never_dropped(folder, state):
    with_state(tiny(), folder, state | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)})
    assert "q_proj.bias is no part of llama" in refused(folder)


@pytest.mark.parametrize("stored", ["embedding", "head", "both the same", "both different"])
def test_a_tied_head_is_what_transformers_makes_of_it(folder, state, caplog, stored):
    if stored == "both the same":
        state[HEAD] = state[EMBEDDING]
    state.pop({"embedding": HEAD, "head": EMBEDDING}.get(stored), None)
    with_state(tiny(), folder, state, tie_word_embeddings=True)
    assert distance_from_transformers(folder) < 1e-6
    untied = stored == "both different"
    assert ("keeping both" in caplog.text) == untied
    assert ("output.weight" in read_gguf(folder.with_suffix(".gguf")).tensors) == untied


def test_an_untied_model_needs_its_head(folder, state):
    del state[HEAD]
    assert "lm_head.weight is missing" in refused(with_state(tiny(), folder, state))


def test_the_embedding_decides_the_vocabulary_size(folder, caplog):
    assert same_model(converted(tiny().copy(folder, vocab_size=500)), tiny().gguf())
    assert "vocab_size of 500, but the embedding has 512 rows" in caplog.text


def test_doubles_become_floats(folder, state):
    with_state(tiny(), folder, {name: tensor.double() for name, tensor in state.items()})
    assert same_model(converted(folder), tiny().gguf())


@pytest.mark.parametrize(
    ("value", "stored", "type"),
    [
        (1e5, "bfloat16", "F16"),
        (1e30, "float32", "Q4_0"),
        (1e300, "float64", "F32"),
        (torch.nan, "float16", "F16"),
    ],
)
def test_a_value_that_the_type_cannot_hold_is_not_written(folder, state, value, stored, type):
    name = "model.layers.1.mlp.up_proj.weight"
    state[name] = state[name].to(getattr(torch, stored))
    state[name][7, 7] = value
    outcome = attempt(
        "convert", with_state(tiny(), folder, state), "-t", type, "-o", folder / "m.gguf"
    )
    assert "blk.1.ffn_up.weight" in outcome.err.splitlines()[-1]
    assert not (folder / "m.gguf").exists()


def test_weights_that_were_never_gathered_are_recognised(folder, state):
    with_state(tiny(), folder, {name: torch.zeros(0) for name in state})
    assert "DeepSpeed" in attempt("convert", folder, "--dry-run").err


def test_a_download_that_was_never_filled_in_gets_a_notice(folder):
    path = tiny().copy(folder) / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[:-100_000] + bytes(100_000))
    assert "seem to be all zeros" in attempt("convert", folder, "--dry-run").err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + data[-999:], "999 bytes longer"),
        (lambda data: b"\xff" * 8 + data[8:], "header claims"),
        (lambda data: (200_000).to_bytes(8, "little") + b"[" * 200_000, "recursion"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "shape and size disagree"),
    ],
)
def test_damaged_safetensors(folder, damage, cause):
    path = tiny().copy(folder) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert re.search(f"model.safetensors: .*{cause}", refused(folder))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.model", "pytorch_model.bin"])
def test_lfs_pointers_are_recognised(folder, name):
    (tiny().copy(folder) / "tokenizer.json").unlink()
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
    (folder / name).write_text(POINTER)
    assert re.search(f"{name}: .* 9976578928 bytes.*git lfs pull", refused(folder))


def test_faults_in_config_shards_and_tokenizer_are_reported_together(sharded):
    (sharded / "config.json").write_text(json.dumps(tiny().config | {"hidden_act": "relu6"}))
    (sharded / "model-00001-of-00003.safetensors").write_text(POINTER)
    (sharded / "model-00003-of-00003.safetensors").write_text("cut")
    (sharded / "tokenizer.json").write_text("{")
    line = refused(sharded)
    assert all(part in line for part in ("4 problems", "relu6", "00001", "00003", "tokenizer.json"))


def test_faults_in_tensors_and_settings_are_reported_together(folder, state):
    del state["model.norm.weight"]
    with_state(tiny(), folder, state | {"score.weight": torch.ones(2, 64)}, intermediate_size=128)
    (folder / "generation_config.json").write_text("[]")
    (folder / "tokenizer_config.json").write_text("{,}")
    parts = ("norm.weight is missing", "score.weight", "not [128, 64]", "generation_", "tokenizer_")
    line = refused(folder)
    assert all(part in line for part in parts), line


@pytest.mark.parametrize(
    ("name", "way_out"),
    [
        ("consolidated.00.pth", "ends in -hf"),
        ("flax_model.msgpack", "Flax"),
        ("m.gguf", "GGUF files"),
    ],
)
def test_other_forms_of_weights_are_named(folder, name, way_out):
    (without_weights(tiny(), folder) / name).touch()
    assert way_out in refused(folder)


def test_a_trainers_folder_points_to_its_checkpoints(tmp_path):
    tiny().copy(tmp_path / "run" / "checkpoint-500")
    assert "one of its folders: checkpoint-500" in refused(tmp_path / "run")


def test_the_current_folder_has_its_own_name(folder, monkeypatch):
    monkeypatch.chdir(tiny().copy(folder))
    assert attempt("convert", ".").out.startswith("llama-F32.gguf")


def test_a_checkpoints_code_does_not_run(folder):
    tiny().copy(
        folder, auto_map={"AutoModelForCausalLM": "modeling.Model", "AutoConfig": "modeling.Config"}
    )
    (folder / "modeling.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert same_model(converted(folder), tiny().gguf())
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-16-le", "\n"),
        ("utf-16-be", "\n"),
        ("utf-32", "\n"),
        ("two marks", "\n"),
        ("utf-8", "\r"),
    ],
)
@pytest.mark.parametrize("name", ["llama", "opt"])
def test_text_files_give_the_same_file_however_they_were_saved(tmp_path, name, encoding, newline):
    folder = tiny(name).copy(tmp_path / name)
    (folder / "README.md").write_text("---\nlicense: mit\nlanguage:\n- no\n---\n# Café\n")
    (folder / "generation_config.json").write_text('{\n"temperature": 0.5\n}\n')
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n→ {{ m.content }}{% endfor %}"
    )
    expected = converted(folder).read_bytes()
    assert b"general.license" in expected
    for path in folder.iterdir():
        if path.suffix in (".json", ".txt", ".md", ".jinja"):
            if encoding == "two marks":
                path.write_text("\ufeff" + path.read_text(), "utf-8-sig")
            else:
                path.write_text(path.read_text(), encoding, newline=newline)
    assert converted(folder).read_bytes() == expected


@pytest.mark.parametrize("named", ["tuned.safetensors", "later/tuned.safetensors"])
def test_the_weights_that_the_config_names_come_first(tmp_path, named):
    folder = tiny().copy(tmp_path / "model", transformers_weights=named)
    assert "correct transformers_weights" in refusal("convert", folder)
    (folder / "later").mkdir()
    save_state({name: 1.5 * x for name, x in load_state(folder).items()}, folder / named)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert distance(model, converted(folder)) < 1e-5 < distance(model, tiny().gguf())
    tiny().copy(folder, transformers_weights="../model.safetensors")
    assert "no safetensors file in its folder" in refusal("convert", folder)


@pytest.mark.parametrize(
    ("weights", "owner"), [("consolidated.safetensors", "Mistral"), ("consolidated.00.pth", "Meta")]
)
def test_a_publishers_own_format_is_named(tmp_path, weights, owner):
    folder = tiny().copy(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / weights)
    (folder / "params.json").write_text("{}")
    assert f"{owner}'s own format" in refusal("convert", folder)
    (folder / "config.json").unlink()
    assert f"{owner}'s own format" in refusal("convert", folder)


def test_a_reranker_of_a_family_that_has_none_gets_a_notice(tmp_path, caplog):
    folder = tiny().copy(tmp_path / "model")
    (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    converted(folder)
    assert "its card calls it a reranker" in caplog.text
