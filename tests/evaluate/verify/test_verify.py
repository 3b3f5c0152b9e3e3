"""`verify` passes right files, and says what is wrong with others."""

import itertools
import json
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Tensor
from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import verify
from ggufsmith.quant.codec import floats
from ggufsmith.text import keys
from support import peers, trained
from support.command import attempt, refusal, succeed
from support.running import altered_file
from support.tiny import IDS, NAMES, tiny


def failures(path, model, **options):
    report = verify(path, model.folder, context=48, **options)
    return {check.name: check.detail for check in report.failures}


def damaged(tmp_path, source, name, change):
    """A copy of a file, with `change` made to one tensor's stored rows."""
    tensor = read_gguf(source).tensors[name]
    rows = tensor.stored().copy()
    change(rows)
    tensor = replace(tensor, read=lambda start, stop: rows[start:stop], mapped=None)
    return altered_file(tmp_path / "damaged.gguf", source, tensors={name: tensor})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("type", "layout", "backend"),
    [
        ("F32", "stock", None),
        ("F32", "native", "cpu"),
        ("Q4_0", "stock", "cpu"),
    ],
)
def test_a_right_file_passes(name, type, layout, backend):
    assert not failures(tiny(name).gguf(type, layout=layout), tiny(name), backend=backend)


# One of each kind of layer, since the limits of a 16-bit type are the tightest.
@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "opt-350m", "gemma2", "gpt-oss", "gemma4", "qwen35moe"]
)
def test_a_right_file_in_16_bits_passes(name):
    assert not failures(tiny(name).gguf("BF16"), tiny(name))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("opt", {"activation_function": "gelu", "layer_norm_elementwise_affine": False}),
        ("opt", {"word_embed_proj_dim": 32}),
        ("deci", {}),
    ],
)
def test_variants_pass_and_no_code_of_the_checkpoints_runs(name, settings, tmp_path):
    model = tiny(name, **settings)
    planted = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    folder = model.copy(tmp_path / "model", auto_map=planted)
    (folder / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert verify(model.gguf(), folder, context=48).passed
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", NAMES)
def test_the_streamed_reference_is_transformers(name):
    from ggufsmith.evaluate.verify.reference import Reference

    hidden = []
    reference = Reference(open_checkpoint(tiny(name).folder))
    logits = reference.run(IDS, [3, 47], lambda state, _: hidden.append(state))
    assert np.allclose(logits, tiny(name).logits()[[3, 47]], atol=1e-4)
    assert len(hidden) == len(arch.trace(read_gguf(tiny(name).gguf())).taps)


def test_gpt2_passes_although_its_large_logits_magnify_the_rounding_of_its_head():
    path, source = trained.gguf(peers.GPT2, "BF16"), peers.checkpoint(peers.GPT2)
    report = verify(path, source, context=32)
    assert report.passed, report.failures


def test_llama_cpps_converter_is_caught_dropping_gemma2s_rope_base(tmp_path):
    model, base = tiny("gemma2", query_pre_attn_scalar=32), "gemma2.rope.freq_base"
    converter, path = peers.source() / "convert_hf_to_gguf.py", tmp_path / "theirs.gguf"
    peers.run(sys.executable, converter, model.folder, "--outtype", "f32", "--outfile", path)
    found = failures(path, model)
    assert found["keys"] == f"{base} is 10000.0, not 1000.0"
    assert "blk.0" in found
    mended = altered_file(tmp_path / "mended.gguf", path, {base: 1000.0})
    assert not failures(mended, model)


def test_memory_does_not_grow_with_depth():
    peaks = []
    for layers in (2, 2, 12):  # the first run fills caches
        model = tiny("llama", num_hidden_layers=layers, intermediate_size=2048)
        path = model.gguf()
        tracemalloc.start()
        assert verify(path, model.folder, context=16).passed
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 3 * 2048 * 64 * 4  # one layer's feed-forward


@pytest.mark.parametrize("type", ["F32", "Q8_0", "Q4_0"])
def test_a_damaged_tensor_is_named_with_its_layer(type, tmp_path):
    def shuffle(rows):
        rows[:] = rows[::-1]

    model = tiny("gemma2")
    found = failures(damaged(tmp_path, model.gguf(type), "blk.1.ffn_down.weight", shuffle), model)
    assert found["tensors"].startswith("blk.1.ffn_down.weight is off by")
    assert [name for name in found if name.startswith("blk.")] == ["blk.1"]


@pytest.mark.parametrize("type", ["F16", "Q4_0"])
def test_one_wiped_row_that_no_text_reaches_is_found(type, tmp_path):
    def wipe(rows):
        rows[200] = 0

    model = tiny("llama", hidden_size=256)
    path = damaged(tmp_path, model.gguf(type), "token_embd.weight", wipe)
    assert list(failures(path, model)) == ["tensors"]


def test_a_nan_fails_and_the_json_stays_json(tmp_path):
    def spoil(rows):
        rows[0, :4] = 0xFF

    path = damaged(tmp_path, tiny().gguf(), "blk.0.attn_v.weight", spoil)
    outcome = attempt("verify", path, "--against", tiny().folder, "--json")
    report = json.loads(outcome.out, parse_constant=pytest.fail)
    assert (outcome.status, report["passed"]) == (1, False)
    assert [c["name"] for c in report["checks"] if not c["passed"]] == [
        "tensors",
        "blk.0",
        "logits",
    ]


@pytest.mark.parametrize(
    ("name", "key", "value", "first"),
    [
        ("gemma2", "gemma2.attn_logit_softcapping", 50.0, "blk.0"),
        ("gemma2", "gemma2.final_logit_softcapping", 30.0, "logits"),
        ("gemma2", "gemma2.attention.sliding_window", 9, "blk.0"),
        ("gemma2", "gemma2.attention.sliding_window_pattern", 0, "blk.1"),
        ("llama", "llama.rope.freq_base", None, "blk.0"),
        ("llama", "llama.attention.head_count_kv", 4, "layers"),
        ("llama", "llama.attention.head_count_kv", 3, "layers"),
        ("llama", "llama.block_count", 1, "layers"),
        ("llama", "llama.context_length", 8, "layers"),
        ("llama", "general.architecture", "falcon", "layers"),
        ("gptj", "phi2.rope.dimension_count", 16, "blk.0"),
    ],
)
def test_a_wrong_key_is_named(name, key, value, first, tmp_path):
    path = altered_file(tmp_path / "a.gguf", tiny(name).gguf(), {key: value})
    found = failures(path, tiny(name))
    assert list(found)[:2] == ["keys", first]
    assert found["keys"].startswith(f"{key} is ")


def test_a_mistake_in_our_own_architecture_is_found(monkeypatch, tmp_path):
    """The keys and tensors are then as converted, so only transformers can tell."""
    monkeypatch.setattr("ggufsmith.arch.parts.windows._slides", lambda layer, period: layer == 0)
    (path,) = convert(tiny("gemma2").folder, tmp_path / "a.gguf")
    assert list(failures(path, tiny("gemma2"))) == ["blk.2", "logits"]


@pytest.mark.parametrize(
    ("token", "type", "said", "ids_differ"),
    [
        ("<table>", keys.TokenType.NORMAL, "has the type normal, not user_defined", True),
        ("<start_of_turn>", keys.TokenType.USER_DEFINED, "user_defined, not control", False),
    ],
)
def test_a_wrong_token_type_is_named(token, type, said, ids_differ, tmp_path):
    model = tiny("gemma2")
    metadata = read_gguf(model.gguf()).metadata
    types = metadata[keys.TYPES].copy()
    types[metadata[keys.TOKENS].index(token)] = type
    found = failures(altered_file(tmp_path / "a.gguf", model.gguf(), {keys.TYPES: types}), model)
    assert repr(token) in found["vocabulary"] and said in found["vocabulary"]
    assert ("token ids" in found) == ids_differ


@pytest.mark.parametrize(
    ("key", "value", "check", "said"),
    [
        (keys.ADD_BOS, False, "token ids", "at token 0"),
        (keys.NAMED_IDS["eos_token"], 9, "vocabulary", "eos_token_id is 9, not 1"),
        (keys.CHAT_TEMPLATE, "{{ bos_token }}hello", "chat template", "from character 5"),
        (keys.CHAT_TEMPLATE, None, "chat template", "the file has none"),
        (keys.MODEL, None, "token ids", "no tokenizer"),
    ],
)
def test_a_wrong_tokenizer_key_fails(key, value, check, said, tmp_path):
    path = altered_file(tmp_path / "a.gguf", tiny("gemma2").gguf(), {key: value})
    assert said in failures(path, tiny("gemma2"))[check]


def test_another_model_fails_without_a_crash():
    # Not NAMES: two fixtures with the same shapes get the same random weights.
    names = ["deci", "gemma2", "gpt2", "gptj", "llama", "mistral", "nemotron", "opt", "opt-350m"]
    for name, other in itertools.pairwise([*names, "qwen2", "qwen3"]):
        assert "tensors" in failures(tiny(name).gguf(), tiny(other))


def test_a_file_may_leave_defaults_out_and_store_a_tied_head(tmp_path):
    model = tiny("gpt2")
    head = replace(read_gguf(model.gguf()).tensors["token_embd.weight"], name="output.weight")
    absent = dict.fromkeys(["gpt2.attention.head_count_kv", "gpt2.attention.key_length"])
    path = altered_file(tmp_path / "a.gguf", model.gguf(), absent, {head.name: head})
    assert not failures(path, model)


def test_the_command(tmp_path):
    model = tiny("gemma2")
    out = succeed("verify", model.gguf(), "--against", model.folder, "--context", 8)
    assert "too few to reach the edge of the 8-token window" in out
    assert out.endswith(f"matches {model.folder}\n")

    name = "blk.2.ffn_norm.weight"
    doubled = Tensor.of(name, 2 * floats(read_gguf(model.gguf()).tensors[name])[0])
    path = altered_file(tmp_path / "a.gguf", model.gguf(), tensors={name: doubled})
    (tmp_path / "text").write_text("A text of one's own.")
    outcome = attempt("verify", path, "--against", model.folder, "--text", tmp_path / "text")
    assert outcome.status == 1
    assert outcome.out.endswith("the first layer that departs is blk.2\n")


@pytest.mark.parametrize(("context", "said"), [(0, "1 or more"), (257, "256 tokens")])
def test_a_context_out_of_range_is_refused(context, said):
    assert said in refusal(
        "verify", tiny().gguf(), "--against", tiny().folder, "--context", context
    )


def test_a_merged_adapter_is_compared_with_its_base_and_adapter(tmp_path):
    from safetensors.numpy import save_file

    a, b = np.random.default_rng(0).normal(0, 0.2, (2, 2, 64)).astype(np.float32)
    module = "base_model.model.model.layers.1.self_attn.q_proj"
    tensors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.T.copy()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    (path,) = convert(tiny().folder, tmp_path / "merged.gguf", lora=tmp_path)
    assert not failures(path, tiny(), lora=tmp_path)
    assert list(failures(path, tiny())) == ["tensors", "blk.1", "logits"]


def test_what_converters_merely_spell_otherwise_is_no_difference(tmp_path):
    model = tiny("qwen2")
    keys = read_gguf(model.gguf()).metadata
    types = keys["tokenizer.ggml.token_type"].copy()
    types[keys["tokenizer.ggml.tokens"].index("<|im_start|>")] = 4  # user-defined
    changes = {"tokenizer.ggml.token_type": types, "qwen2.rope.scaling.original_context_length": 99}
    file = altered_file(tmp_path / "m.gguf", model.gguf(), changes)
    assert verify(file, model.folder, context=16).failures == []


def test_a_template_in_chat_template_json_is_compared_too(tmp_path):
    folder = tiny().copy(tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    template = {"chat_template": settings.pop("chat_template")}
    (folder / "chat_template.json").write_text(json.dumps(template))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "4 chats render alike" in succeed("verify", tiny().gguf(), "--against", folder)


def test_a_fused_file_is_compared_part_by_part(tmp_path):
    model = tiny("qwen2")
    tensors, changes = read_gguf(model.gguf("Q8_0")).tensors, {}
    for kind in ("weight", "bias"):
        parts = [tensors[f"blk.0.attn_{x}.{kind}"] for x in "qkv"]
        name, stored = f"blk.0.attn_qkv.{kind}", np.concatenate([t.stored().ravel() for t in parts])
        fused = replace(parts[0], shape=(sum(t.shape[0] for t in parts), *parts[0].shape[1:]))
        rows = stored.reshape(fused.rows, -1)
        changes[name] = replace(
            fused, name=name, read=lambda a, b, rows=rows: rows[a:b], mapped=None
        )
        changes |= {part.name: None for part in parts}
    path = altered_file(tmp_path / "a.gguf", model.gguf("Q8_0"), tensors=changes)
    assert verify(path, model.folder, context=16).proved


def test_a_family_that_transformers_lacks_gets_the_command_to_upgrade(monkeypatch):
    path, folder = tiny().gguf(), tiny().folder
    monkeypatch.setattr("ggufsmith.evaluate.verify.models.transformers.CONFIG_MAPPING", {})
    monkeypatch.setattr("ggufsmith.evaluate.verify.releases.version", lambda _: "5.0.0")
    line = refusal("verify", path, "--against", folder)
    assert line.endswith("which has no llama; run pip install 'transformers>=5.27'")


@pytest.mark.parametrize(("release", "doubted"), [("5.0.0", True), ("5.27.0", False)])
def test_right_weights_that_run_otherwise_put_an_early_release_in_doubt(
    tmp_path, monkeypatch, release, doubted
):
    monkeypatch.setattr("ggufsmith.evaluate.verify.releases.version", lambda _: release)
    report = verify(tiny().gguf(), tiny().copy(tmp_path / "llama", rope_theta=9.0), context=16)
    assert not report.passed
    assert report.reference.endswith("pip install 'transformers>=5.27'") == doubted
