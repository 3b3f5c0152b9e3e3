"""A quantized file is told from its close relatives, whoever rounded it and however coarsely."""

import json
import re
import shutil
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ggufsmith.checkpoint.adapter.settings import AdapterSettings
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.checkpoint.packed import decoded
from ggufsmith.checkpoint.view import as_weights
from ggufsmith.container import Tensor, read_gguf
from ggufsmith.convert import convert, quantize
from ggufsmith.evaluate.verify import verify
from ggufsmith.evaluate.verify.identity import identify
from ggufsmith.quant import fingerprint
from ggufsmith.quant.codec import floats
from support import peers
from support.adapters import edit, trained
from support.command import attempt, succeed
from support.edits import load_state, with_state
from support.running import altered_file
from support.tiny import PROSE, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TYPES = [
    "Q8_0",
    "Q6_K",
    "Q5_K_M",
    "Q5_1",
    "Q5_0",
    "Q4_K_M",
    "Q4_1",
    "Q4_0",
    "IQ4_XS",
    "IQ4_NL",
    "Q3_K_M",
    "Q2_K",
]
NO_FINGERPRINT = {fingerprint.KEY: None}
CHANGE = 0.01


def wide():
    return tiny(hidden_size=256, intermediate_size=256)


def moved(state, share):
    """A full fine-tune of the matrices. Norms are stored exactly, and would give it away."""
    generator = torch.Generator().manual_seed(2)
    return {
        name: x + share * (x.ndim > 1) * x.std() * torch.randn(x.shape, generator=generator)
        for name, x in state.items()
    }


def narrowed(state, dtype=torch.bfloat16):
    return {name: x.to(dtype) for name, x in state.items()}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base, a LoRA of its Q and V, PEFT's merge of that, and a full fine-tune."""
    home, base = tmp_path_factory.mktemp("family"), wide()
    model = trained(base, home / "adapter", target_modules=["q_proj", "v_proj"])
    q = model.base_model.model.model.layers[0].self_attn.q_proj
    shrink = float(CHANGE * q.weight.norm() / q.get_delta_weight("default").norm().detach())
    for name, parameter in model.named_parameters():
        parameter.data *= shrink if "lora_B" in name else 1
    model.save_pretrained(home / "adapter")
    with_state(base, home / "merged", model.merge_and_unload().state_dict())
    with_state(base, home / "full", moved(load_state(base.folder), CHANGE))
    succeed(
        "calibrate", base.folder, "--text", PROSE, "--context", 128, "-o", home / "imatrix.gguf"
    )
    folders = {name: home / name for name in ("adapter", "merged", "full")}
    return SimpleNamespace(base=base.folder, home=home, **folders)


@cache
def opened(folder):
    checkpoint = open_checkpoint(folder)
    return as_weights(checkpoint), checkpoint


@cache
def unquantized(folder, type):
    return convert(folder, folder.with_name(f"{folder.name}-{type}.gguf"), type=type)[0]


def judged(path, folder):
    identity = identify(read_gguf(path), *opened(folder), lambda *_: None)
    passed = all(check.passed for check in identity.checks)
    return ("proved" if identity.proved else "passed" if passed else "failed"), identity.conclusion


def made_by_us(folder, path, type, imatrix):
    """With no fingerprint, so that the weights alone decide."""
    quantize(unquantized(folder, "F32"), path.with_suffix(".ours"), type=type, imatrix=imatrix)
    return altered_file(path, path.with_suffix(".ours"), NO_FINGERPRINT)


def made_by_llama_cpp(folder, path, type, imatrix):
    half = unquantized(folder, "F16")
    options = ["--imatrix", imatrix] if imatrix else []
    peers.run(peers.stock_tool("llama-quantize"), *options, half, path, type, 1)
    return path


@pytest.mark.parametrize("make", [made_by_us, made_by_llama_cpp])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
@pytest.mark.parametrize("type", TYPES)
def test_a_base_and_its_fine_tunes_are_told_apart(family, tmp_path, make, weighted, type):
    imatrix = family.home / "imatrix.gguf" if weighted else None
    base, tuned = (
        make(folder, tmp_path / f"{folder.name}.gguf", type, imatrix)
        for folder in (family.base, family.merged)
    )
    for path, folder in ((base, family.base), (tuned, family.merged), (tuned, family.adapter)):
        assert judged(path, folder)[0] == "proved"
    assert judged(base, family.adapter) == (
        "failed",
        "it is most likely the base model, without the adapter",
    )
    for path, folder in ((base, family.merged), (base, family.full), (tuned, family.base)):
        verdict, said = judged(path, folder)
        assert verdict == "failed" and "base model or a fine-tune" in said


def test_the_message_says_how_much_differs_and_where(family):
    said = judged(wide().gguf("Q4_K_M"), family.merged)[1]
    assert re.search(r"4 of 21 tensors differ by about (0.[89]|1)% \(attn_q, attn_v\)", said)
    assert "another model altogether" in judged(tiny("qwen2").gguf("Q4_0"), tiny().folder)[1]


@pytest.mark.parametrize("type", ["Q8_0", "Q2_K"])
def test_a_calibrated_file_rests_on_the_adapter_or_on_its_own_claim(family, tmp_path, type):
    base, tuned = (
        convert(folder, tmp_path / folder.name, type=type, calibrate=PROSE)[0]
        for folder in (family.base, family.adapter)
    )
    assert judged(tuned, family.adapter)[0] == "proved"
    verdict, said = judged(tuned, family.merged)
    assert verdict == "passed" and "only the file's own claim" in said
    for path, folder in ((base, family.merged), (base, family.full), (tuned, family.base)):
        assert judged(path, folder)[0] == "failed"

    # A file with another's fingerprint, or with none, is never proved to be what it is not.
    for claim in (read_gguf(tuned).metadata[fingerprint.KEY], None):
        false = altered_file(tmp_path / f"{claim is None}.gguf", base, {fingerprint.KEY: claim})
        assert judged(false, family.adapter)[0] == "failed"
        assert judged(false, family.merged)[0] == "passed"


def test_a_small_row_of_a_calibrated_file_may_carry_the_errors_of_others(tmp_path):
    state, name = load_state(wide().folder), "blk.0.attn_q.weight"
    state["model.layers.0.self_attn.q_proj.weight"][0] /= 60
    folder = with_state(wide(), tmp_path / "model", state)
    (path,) = convert(folder, tmp_path / "model.gguf", type="Q4_0", calibrate=PROSE)
    tensor, source = read_gguf(path).tensors[name], floats(opened(folder)[0].tensors[name])[0]
    assert np.linalg.norm(floats(tensor)[0] - source) > np.linalg.norm(source)
    assert judged(path, folder)[0] == "passed"

    rows = tensor.read(0, tensor.rows).copy()
    rows[0] = 0
    wiped = {name: replace(tensor, read=lambda start, stop: rows[start:stop], mapped=None)}
    assert judged(altered_file(tmp_path / "wiped.gguf", path, (), wiped), folder)[0] == "failed"


def test_a_false_fingerprint_does_not_outweigh_the_weights(family, tmp_path):
    claim = read_gguf(convert(family.merged, tmp_path, type="Q4_0")[0]).metadata[fingerprint.KEY]
    false = altered_file(tmp_path / "false.gguf", wide().gguf("Q4_0"), {fingerprint.KEY: claim})
    assert judged(false, family.merged)[0] == "failed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("type", ["Q8_0", "Q2_K"])
def test_one_model_in_16_and_in_32_bits_is_no_false_alarm(family, tmp_path, dtype, type):
    half = with_state(wide(), tmp_path / "half", narrowed(load_state(family.merged), dtype))
    from_half, from_whole = (convert(f, tmp_path, type=type)[0] for f in (half, family.merged))
    for folder in (half, family.merged, family.adapter):
        assert judged(from_half, folder)[0] == "proved"
    verdict, said = judged(from_whole, half)
    assert verdict != "failed"
    if dtype == torch.bfloat16:  # which makes many weights equal that the file tells apart
        assert verdict == "passed" and "more precise than the checkpoint's" in said
    assert judged(wide().gguf(type), half)[0] == "failed"


def test_relatives_that_are_both_in_16_bits(tmp_path):
    state = narrowed(load_state(wide().folder))
    base = with_state(wide(), tmp_path / "base", state)
    tuned = with_state(wide(), tmp_path / "tuned", narrowed(moved(state, CHANGE)))
    path = made_by_llama_cpp(base, tmp_path / "base.gguf", "Q2_K", None)
    assert [judged(path, folder)[0] for folder in (base, tuned)] == ["proved", "failed"]


def test_a_file_quantized_twice_is_still_its_sources(family, tmp_path):
    (path,) = quantize(
        wide().gguf("Q8_0"), tmp_path / "twice", type="Q4_K_M", allow_requantize=True
    )
    assert [judged(path, folder)[0] for folder in (family.base, family.full)] == [
        "proved",
        "failed",
    ]


def test_a_16_bit_file_of_a_relative_within_its_types_error(tmp_path):
    near = with_state(wide(), tmp_path / "near", moved(load_state(wide().folder), 0.002))
    assert judged(wide().gguf("BF16"), near)[0] == "failed"


@pytest.mark.parametrize(("type", "factor"), [("Q8_0", 1.005), ("Q4_K_M", 0.93)])
def test_a_relative_whose_rows_are_only_rescaled(tmp_path, type, factor):
    state, name = load_state(wide().folder), "model.layers.1.mlp.up_proj.weight"
    scaled = with_state(wide(), tmp_path / "scaled", state | {name: factor * state[name]})
    path = made_by_llama_cpp(wide().folder, tmp_path / "base.gguf", type, None)
    verdict, said = judged(path, scaled)
    assert verdict == "failed" and "(ffn_up)" in said


def test_codebooks_prove_nothing_by_their_order(family, tmp_path):
    path = made_by_llama_cpp(family.base, tmp_path / "a.gguf", "IQ3_S", None)
    verdict, said = judged(path, family.base)
    assert verdict == "passed" and "uses codebooks" in said
    assert judged(path, family.adapter)[0] == "failed"


@pytest.mark.parametrize(
    ("alpha", "verdict", "said"),
    [(12, "failed", "holds 50% of the adapter's change"), (6e-4, "passed", "changes too little")],
)
def test_another_share_of_the_adapter(family, tmp_path, alpha, verdict, said):
    source = family.adapter if verdict == "failed" else family.base
    path = made_by_us(source, tmp_path / "a.gguf", "Q8_0", None)
    other = shutil.copytree(family.adapter, tmp_path / "other")
    edit(other / "adapter_config.json", lora_alpha=alpha)
    found = judged(path, other)
    assert found[0] == verdict and said in found[1]


def test_the_adapters_share_is_reported_when_the_tensors_fail_too(family, tmp_path):
    def checks(path):
        identity = identify(read_gguf(path), *opened(family.adapter), lambda *_: None)
        return {check.name: check for check in identity.checks}

    found = checks(wide().gguf("F16"))
    assert list(found) == ["tensors", "adapter"]
    assert not found["tensors"].passed and not found["adapter"].passed
    assert "holds 0% of its change" in found["adapter"].detail
    stranger = with_state(wide(), tmp_path / "stranger", moved(load_state(wide().folder), 10))
    assert list(checks(convert(stranger, tmp_path / "a.gguf")[0])) == ["tensors"]


def test_the_command_says_what_the_verdict_rests_on(family):
    path, short = wide().gguf("Q4_K_M"), ("--context", 8)
    report = json.loads(succeed("verify", path, "--against", family.base, "--json", *short))
    assert (report["passed"], report["proved"]) == (True, True)
    assert report["reference"].startswith("transformers 5")
    outcome = attempt("verify", path, "--against", family.adapter, *short)
    assert outcome.status == 1
    assert "adapter applied by PEFT" in outcome.out
    assert "Diagnosis: it is most likely the base model, without the adapter" in outcome.out


def test_a_mistake_in_our_merging_is_found_even_at_two_bits(family, tmp_path, monkeypatch):
    monkeypatch.setattr(AdapterSettings, "scale", lambda self, module: 1.4)  # for 1.5
    (path,) = convert(family.adapter, tmp_path, type="Q2_K")
    assert [check.name for check in verify(path, family.adapter, context=8).failures] == ["merging"]
    monkeypatch.setitem(sys.modules, "peft", None)
    report = verify(path, family.adapter, context=8)
    assert "merged by ggufsmith, since PEFT is not installed" in report.reference


def test_a_mistake_in_our_decoding_is_found(tmp_path, monkeypatch):
    state = load_state(tiny().folder)
    name = "model.layers.0.mlp.up_proj.weight"
    state |= {
        name: (8 * state[name]).to(torch.float8_e4m3fn),
        f"{name}_scale": torch.tensor([1 / 8]),
    }
    folder = with_state(
        tiny(), tmp_path / "fp8", state, quantization_config={"quant_method": "fp8"}
    )
    report = verify(convert(folder, tmp_path / "a.gguf")[0], folder, context=8)
    assert report.proved and "weights decoded by torch" in report.reference

    def mistaken(*given):
        tensors = decoded(*given)
        return tensors | {name: Tensor.of(name, 1.01 * floats(tensors[name]))}

    monkeypatch.setattr("ggufsmith.checkpoint.folder.decoded", mistaken)
    (path,) = convert(folder, tmp_path / "b.gguf", type="Q4_0")
    assert [check.name for check in verify(path, folder, context=8).failures] == ["decoding"]
