"""`--lora` on a model that runs."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import ggufsmith
from ggufsmith import Error, arch
from ggufsmith.container import Tensor, read_gguf, write_gguf
from ggufsmith.convert import convert, quantize
from ggufsmith.convert.cached import runnable_weights
from ggufsmith.quant.codec import floats
from support import peers
from support.adapters import distance, edit, logits_with, trained
from support.command import refusal, succeed
from support.embedders import TEXTS, cosines, embedder
from support.fusing import fused_file, fused_qkv, scaled
from support.measures import mean_kl
from support.running import MOST_KL, altered_file
from support.tiny import IDS, PROSE, tiny, transformers_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Q = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    trained(tiny(), folder := tmp_path_factory.mktemp("adapters") / "tuned", step=0.05)
    return folder


@pytest.fixture(scope="module")
def file(folder):
    return convert(folder, folder.parent, adapter_only=True)[0]


def test_a_change_far_below_a_quantized_step_stays_exact(tmp_path):
    """The truth is PEFT on the weights that the quantized file holds."""
    base, model = tiny().gguf("Q4_0"), trained(tiny(), tmp_path, step=0.003, init_lora_weights=True)
    stored, state = read_gguf(base).tensors, model.state_dict()
    for row in arch.from_weights(read_gguf(base)).table():
        if row.name in stored and stored[row.name].type.quantized:
            (key,) = (k for k in state if k.replace(".base_layer", "").endswith(row.sources[0]))
            order = np.arange(len(state[key]), dtype=np.float32)[:, None]
            order = floats(row.transform(Tensor.of("", order))) if row.transform else order
            state[key][order[:, 0].astype(int)] = torch.from_numpy(floats(stored[row.name]))
    plain, wanted = logits_with(base, None), transformers_logits(model, IDS)
    assert np.abs(logits_with(base, tmp_path) - wanted).max() < 0.01 * np.abs(plain - wanted).max()
    matrices = arch.trace(runnable_weights(base, lora=tmp_path)).matrices()
    assert {m.name: m.type for m in matrices if min(m.shape) > 4}[Q] == stored[Q].type


def test_the_files_of_llama_cpps_converter(tmp_path):
    wanted, tokens = {}, ["embed_tokens", "q_proj", "k_proj", "down_proj", "lm_head"]
    for name, modules in (("llama", tokens), ("phi3", "all-linear"), ("mistral", "all-linear")):
        model = trained(tiny(name), tmp_path / name, step=0.05, target_modules=modules)
        wanted[name] = transformers_logits(model, IDS)
    driver = Path(peers.__file__).with_name("their_converter.py")
    peers.run(sys.executable, driver, peers.source(), *(tmp_path / name for name in wanted))
    for name, logits in wanted.items():  # a checkpoint runs in the native layout
        theirs = tmp_path / name / "theirs.gguf"
        assert mean_kl(logits, logits_with(tiny(name).folder, theirs)) <= MOST_KL
        ours = read_gguf(*convert(tmp_path / name, tmp_path, adapter_only=True)).tensors
        assert ours.keys() == read_gguf(theirs).tensors.keys()
        for key, tensor in read_gguf(theirs).tensors.items():
            np.testing.assert_allclose(floats(ours[key]), floats(tensor), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", {}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", {}, {"modules_to_save": ["q_norm"]}),
        ("gptneox", {}, {"bias": "all"}),
        ("opt", {}, {"target_modules": ["k_proj", "fc1"]}),
    ],
)
def test_whole_tensors_and_tied_heads(name, changes, settings, tmp_path):
    base = tiny(name, **changes)
    model = trained(base, tmp_path, step=0.05, **settings)
    assert mean_kl(transformers_logits(model, IDS), logits_with(base.gguf(), tmp_path)) <= MOST_KL
    (merged,) = quantize(base.gguf(), tmp_path / "a.gguf", lora=tmp_path)
    (usual,) = convert(tmp_path, tmp_path / "b.gguf")
    assert distance(model, merged) <= MOST_KL
    assert read_gguf(merged).tensors.keys() == read_gguf(usual).tensors.keys()


def test_a_base_that_stores_its_matrices_fused_and_scaled(tmp_path):
    model = trained(tiny("qwen2"), tmp_path / "a", target_modules=["q_proj", "v_proj", "o_proj"])
    write_gguf(base := tmp_path / "base.gguf", scaled(fused_qkv(read_gguf(tiny("qwen2").gguf()))))
    assert mean_kl(transformers_logits(model, IDS), logits_with(base, tmp_path / "a")) <= MOST_KL
    assert distance(model, *quantize(base, tmp_path / "m.gguf", lora=tmp_path / "a")) <= MOST_KL

    model = trained(tiny("qwen35"), tmp_path / "b", step=0.05)
    base = fused_file(tmp_path / "hybrid.gguf", tiny("qwen35").gguf())
    assert mean_kl(transformers_logits(model, IDS), logits_with(base, tmp_path / "b")) <= MOST_KL


def test_an_adapter_for_a_fused_base_runs_on_one_that_is_not(file, tmp_path):
    rng, base = np.random.default_rng(0), read_gguf(tiny().gguf())
    write_gguf(fused := tmp_path / "fused.gguf", fused_qkv(base))
    rows, width = read_gguf(fused).tensors[name := "blk.0.attn_qkv.weight"].shape
    shapes = {f"{name}.lora_a": (2, width), f"{name}.lora_b": (rows, 2)}
    tensors = {key: Tensor.of(key, 0.1 * rng.normal(size=size)) for key, size in shapes.items()}
    write_gguf(lora := tmp_path / "a.gguf", replace(read_gguf(file), tensors=tensors))
    wanted = peers.stock_logits(fused, IDS, lora=lora, build="llama")
    assert mean_kl(wanted, tiny().logits()) > 100 * MOST_KL
    for path in (fused, tiny().gguf()):
        assert mean_kl(wanted, logits_with(path, lora)) <= MOST_KL


def test_a_scale_of_attention_that_only_the_config_knows(tmp_path, caplog):
    base = tiny("gpt2", scale_attn_by_inverse_layer_idx=True)
    wanted = transformers_logits(trained(base, tmp_path, target_modules=["c_attn"]), IDS)
    assert mean_kl(wanted, logits_with(base.gguf(), tmp_path)) <= MOST_KL
    edit(tmp_path / "adapter_config.json", base_model_name_or_path=None)
    assert mean_kl(wanted, logits_with(base.folder, tmp_path)) <= MOST_KL
    assert "does not record" not in caplog.text
    logits_with(base.gguf(), tmp_path)
    assert "does not record its scale of attention" in caplog.text


def test_an_embedder(tmp_path):
    base = embedder(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules=["query", "dense"], init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(base), settings).eval()
    model.save_pretrained(folder := tmp_path / "tuned")
    ids = transformers.AutoTokenizer.from_pretrained(base)(TEXTS[0], return_tensors="pt")
    wanted = model(**ids).last_hidden_state[0].mean(0).detach().numpy()
    for lora in (None, folder, *convert(folder, tmp_path, adapter_only=True)):
        with ggufsmith.load(base, lora=lora) as loaded:
            assert (cosines(wanted, loaded.embed(TEXTS[0])) > 1 - 1e-5) == bool(lora)


def test_the_commands_take_an_adapter(folder, file, tmp_path):
    (merged,), base = convert(folder, tmp_path), tiny().gguf()
    words = "Once", "-n", 8, "--temperature", 0
    assert succeed("run", base, *words, "--lora", file) == succeed("run", merged, *words)
    assert succeed("run", base, *words) != succeed("run", merged, *words)
    scoring = "perplexity", base, "--lora", folder, "--context", 32, "--chunks", 2, "--json"
    assert json.loads(succeed(*scoring, "--text", PROSE, "--base", merged))["kl"] < 1e-5
    assert json.loads(succeed(*scoring, "--text", PROSE, "--base", base))["kl"] > 1e-2
    (text := tmp_path / "a.jsonl").write_text('{"text": "One small document."}\n')
    found = (succeed(*c, "--text", text) for c in (scoring, ("perplexity", merged, "--json")))
    np.testing.assert_allclose(*(json.loads(each)["perplexity"] for each in found), rtol=1e-2)


def test_a_session_is_resumed_only_under_its_own_adapter(file, tmp_path):
    saved, base = tmp_path / "session", tiny().gguf()
    with ggufsmith.load(base, lora=file) as model, model.session() as session:
        session.feed(IDS)
        session.save(saved)
    with ggufsmith.load(base, lora=shutil.copy(file, tmp_path / "same.gguf")) as model:
        assert model.session(saved).tokens == IDS
    for lora in (None, altered_file(tmp_path / "a.gguf", file, {"adapter.lora.alpha": 7.0})):
        with ggufsmith.load(base, lora=lora) as model, pytest.raises(Error, match="another model"):
            model.session(saved)


@pytest.mark.parametrize(
    ("name", "changes", "as_peft", "as_file"),
    [
        ("llama", {"intermediate_size": 128}, r"its blk.0.ffn_\w+.weight is \[", None),
        ("llama", {"num_hidden_layers": 1}, r"layers.1.\S+ is no matrix", "has no blk.1"),
        ("granite", {}, "the architecture llama, and .* has granite", None),
    ],
)
def test_another_base_is_refused(name, changes, as_peft, as_file, folder, file):
    for lora, cause in ((folder, as_peft), (file, as_file or as_peft)):
        with pytest.raises(Error, match=cause):
            ggufsmith.load(tiny(name, **changes).gguf(), lora=lora)


def pair(name, first, second):
    return {f"{name}.lora_a": np.ones(first), f"{name}.lora_b": np.ones(second)}


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"adapter.type": "control"}, {}, "adapter.type is 'control'"),
        ({"adapter.alora.invocation_tokens": np.ones(2, np.uint32)}, {}, "alora"),
        ({"adapter.lora.alpha": np.nan}, {}, "alpha is nan"),
        ({"adapter.lora.alpha": "16"}, {}, "alpha is no float"),
        ({"general.architecture": None}, {}, "for the architecture None"),
        ({}, {f"{Q}.lora_b": None}, "lacks its lora_a or lora_b"),
        ({}, {f"{Q}.lora_b": np.ones((64, 3))}, "make no product"),
        ({}, {f"{Q}.lora_b": np.full((64, 4), 3e38)}, "is not finite"),
        ({}, pair(Q, (1, 2, 64), (1, 64, 2)), r"is [1, 64, 64], not [64, 64]"),
        ({}, pair("output_norm.weight", (2, 64), (1, 2)), "which nothing multiplies by"),
        ({}, {Q: np.ones((64, 64))}, "is no part of a LoRA"),
        ({}, {"output_norm.weight": np.ones(3)}, "is [3], not [64]"),
    ],
)
def test_an_unsound_adapter_file_is_refused(keys, tensors, cause, file, tmp_path):
    tensors = {name: None if x is None else Tensor.of(name, x) for name, x in tensors.items()}
    lora = altered_file(tmp_path / "a.gguf", file, keys, tensors)
    assert cause in refusal("run", tiny().gguf(), "a", "--lora", lora)


def test_a_norm_in_an_adapter_file_is_used(file, tmp_path, caplog):
    norm = read_gguf(tiny().gguf()).tensors["output_norm.weight"]
    doubled = {norm.name: Tensor.of(norm.name, 2 * floats(norm)[0])}
    found = logits_with(tiny().gguf(), altered_file(tmp_path / "a.gguf", file, (), doubled))
    np.testing.assert_allclose(found, 2 * logits_with(tiny().gguf(), file), rtol=1e-5)
    assert "which llama.cpp passes over" in caplog.text
