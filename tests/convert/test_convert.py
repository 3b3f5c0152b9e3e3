"""`quantize` and `convert` as their users run them."""

import dataclasses
import json
import math
import os
import shutil
import sys
from collections import Counter

import gguf
import numpy as np
import pytest
import torch

from ggufsmith.container.reader import read_gguf
from ggufsmith.container.types import BF16, F32, Q4_K, Q6_K, type_with_id
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.container.writer import write_gguf
from ggufsmith.convert import convert, quantize, stream
from ggufsmith.convert.options import Targets
from ggufsmith.convert.plan import plan
from ggufsmith.evaluate.verify.models import build_model
from ggufsmith.quant.codec import encode, floats
from ggufsmith.quant.fingerprint import fingerprint_keys
from support import peers
from support.command import attempt, refusal, succeed
from support.running import altered_file
from support.skeleton import imatrix_file, random_importance, skeleton
from support.tiny import tiny


@pytest.fixture
def model(tmp_path):
    skeleton(tmp_path / "model-F32.gguf")
    return tmp_path / "model-F32.gguf"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "q.gguf"


def types_in(path):
    return {name: tensor.type.name for name, tensor in read_gguf(path).tensors.items()}


def replace_tensors(path, **values):
    weights = read_gguf(path)
    tensors = {f"{name}.weight": Tensor.of(f"{name}.weight", v) for name, v in values.items()}
    write_gguf(path, dataclasses.replace(weights, tensors=weights.tensors | tensors))


def test_dry_run_gives_the_exact_size_and_names_the_fallbacks(tmp_path, out):
    skeleton(tmp_path / "m.gguf", layers=8, width=288)
    arguments = ("quantize", tmp_path / "m.gguf", "-t", "q4_k_m", "-o", out)
    lines = [" ".join(line.split()) for line in succeed(*arguments, "--dry-run").splitlines()]
    assert not out.parent.exists()
    assert "blk.*.ffn_down.weight 3 x 512 Q6_K 1.26 kB in 0,3,6-7" in lines
    assert "blk.*.ffn_up.weight 3 x 288 Q5_0 594 B in 0-7 not Q4_K: rows of 288" in "".join(lines)

    assert "rows of 288 do not divide" in refusal(*arguments, "--strict")
    outcome = attempt(*arguments)
    assert outcome.err.startswith("warning:")
    assert "rows of 288 do not divide" in outcome.err
    assert f"{out.stat().st_size:,} bytes" in lines[0]


def test_several_types_read_each_weight_once_and_match_single_runs(model, tmp_path):
    weights, rows_read = read_gguf(model), Counter()

    def counted(tensor):
        def read(start, stop):
            rows_read[tensor.name] += stop - start
            return tensor.read(start, stop)

        return dataclasses.replace(tensor, read=read)

    watched = Weights("m", weights.metadata, {n: counted(t) for n, t in weights.tensors.items()})
    options = {"type": "Q4_K_M,q8_0,Q4_K,F16"}
    outputs = plan(watched, "model-F32", tmp_path / "all", options, Targets.of(options))
    assert not rows_read
    fingerprint_keys(watched)  # which reads a few rows once more
    for name in rows_read:
        rows_read[name] *= -1
    stream.write_outputs(watched, outputs, {})
    assert all(rows_read[n] == t.rows for n, t in weights.tensors.items() if t.rows > 1)

    names = ["model-F16.gguf", "model-Q4_K_M.gguf", "model-Q8_0.gguf"]
    assert sorted(path.name for path in (tmp_path / "all").iterdir()) == names
    for output in outputs:
        (single,) = quantize(model, tmp_path, type=output.mix.name)
        assert single.read_bytes() == output.path.read_bytes()


def test_bytes_depend_on_neither_threads_nor_block_size(model, tmp_path, monkeypatch):
    replace_tensors(model, output=np.random.default_rng(0).normal(size=(333, 256)))
    (one,) = quantize(model, tmp_path / "one.gguf", type="Q3_K_M", threads=1)
    monkeypatch.setattr(stream, "BLOCK_WEIGHTS", 1)
    (five,) = quantize(model, tmp_path / "five.gguf", type="Q3_K_M", threads=5)
    assert one.read_bytes() == five.read_bytes()


def test_the_first_matching_pattern_beats_the_mix(model, out):
    patterns = ["blk.1.ffn_*=q8_0", "ffn_up=IQ4_XS", "output=BF16", "blk.0.attn_[qk]=Q2_K"]
    succeed("quantize", model, "-t", "Q5_K_S", "-o", out, *(f"--tensor-type={p}" for p in patterns))
    assert {name: type for name, type in types_in(out).items() if type not in ("Q5_K", "F32")} == {
        "output.weight": "BF16",
        "blk.0.attn_q.weight": "Q2_K",
        "blk.0.attn_k.weight": "Q2_K",
        "blk.0.ffn_up.weight": "IQ4_XS",
        "blk.1.ffn_up.weight": "Q8_0",
        "blk.1.ffn_down.weight": "Q8_0",
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-t", "Q4_K_X"], "no type 'Q4_K_X'"),
        (["-t", "Q2_K_S"], "needs --imatrix"),
        (["-t", "Q8_0", "--imatrix", "absent.gguf"], "absent.gguf: cannot read"),
        (["-t", "Q8_0", "--tensor-type", "attn_v"], "expected PATTERN=TYPE"),
        (["-t", "Q8_0", "--tensor-type", "attn_v=Q4_K_M"], "cannot have the type 'Q4_K_M'"),
        (["-t", "Q8_0", "--tensor-type", "attn_norm=F16"], "matches no matrix"),
        ([], "name a type with -t"),
    ],
)
def test_refuses_bad_options_before_writing(model, out, arguments, words):
    assert words in refusal("quantize", model, "-o", out, *arguments)
    assert not out.parent.exists()


def test_never_overwrites_its_input(model):
    assert "this is an input" in refusal("quantize", model, "-t", "F16", "-o", model, "--force")


def test_quantizing_twice_takes_a_flag(model, out, tmp_path):
    (once,) = quantize(model, tmp_path, type="Q8_0")
    assert "--allow-requantize" in refusal("quantize", once, "-t", "Q4_K_S", "-o", out)
    succeed("quantize", once, "-t", "Q4_K_S", "-o", out, "--allow-requantize")
    before, after = (read_gguf(path).tensors["blk.0.ffn_up.weight"] for path in (once, out))
    np.testing.assert_array_equal(after.stored(), encode(floats(before), Q4_K))
    (widened,) = quantize(once, tmp_path / "wide.gguf", type="F32")  # loses nothing more
    np.testing.assert_array_equal(floats(read_gguf(widened).tensors[before.name]), floats(before))


def test_patterns_alone_leave_the_rest_of_a_file_as_it_is(model, out, tmp_path):
    (once,) = quantize(model, tmp_path, type="Q3_K_L")
    succeed("quantize", once, "--tensor-type", "output=F16", "-o", out)
    assert types_in(out) == types_in(once) | {"output.weight": "F16"}
    np.testing.assert_equal(read_gguf(out).metadata, read_gguf(once).metadata)


def test_each_expert_is_encoded_with_its_own_importance(tmp_path, out):
    weights = skeleton(tmp_path / "m.gguf", architecture="unheard_of", experts=4)
    importance = random_importance(weights)
    imatrix = imatrix_file(tmp_path / "i.gguf", importance)
    succeed("quantize", tmp_path / "m.gguf", "-t", "Q4_K_S", "--imatrix", imatrix, "-o", out)
    name, written = "blk.1.ffn_up_exps.weight", read_gguf(out)
    experts = floats(weights.tensors[name]).reshape(4, 3, 256)
    expected = [encode(e, Q4_K, i) for e, i in zip(experts, importance[name], strict=True)]
    np.testing.assert_array_equal(written.tensors[name].stored(), np.concatenate(expected))
    assert written.tensors["blk.1.ffn_gate_inp.weight"].type == F32
    assert written.metadata["quantize.imatrix.file"] == "i.gguf"


def test_the_head_is_most_exact_where_its_norm_is_largest(model, out):
    norm = np.ones(256)
    norm[5::64] = 20
    replace_tensors(model, output_norm=norm)
    quantize(model, out, type="Q6_K")
    head, written = (read_gguf(path).tensors["output.weight"] for path in (model, out))
    assert written.type == Q6_K
    errors = np.square(floats(written) - floats(head))
    assert errors[:, 5::64].mean() < 0.25 * errors.mean()


@pytest.mark.parametrize(
    ("name", "value", "type"),
    [
        ("blk.1.ffn_up", np.nan, "Q4_K_M"),
        ("blk.1.ffn_up", np.inf, "F32"),
        ("blk.1.ffn_up", 1e5, "BF16,F16"),
        ("output_norm", np.nan, "Q8_0"),
    ],
)
def test_a_value_out_of_range_names_its_tensor_and_leaves_no_file(model, out, name, value, type):
    tensor = read_gguf(model).tensors[f"{name}.weight"]
    values = floats(tensor).copy()
    values[-1, -1] = value
    replace_tensors(model, **{name: values.reshape(tensor.shape)})
    assert tensor.name in refusal("quantize", model, "-t", type, "-o", f"{out.parent}/")
    assert not any(out.parent.iterdir())


def test_refuses_to_start_without_room(model, out, monkeypatch):
    usage = shutil.disk_usage(model)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "1,000 are free" in refusal("quantize", model, "-t", "Q8_0", "-o", out)


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_memory_does_not_follow_the_size_of_a_tensor(tmp_path):
    def zeros(start, stop):
        return np.zeros((stop - start, 2 * 8192), np.uint8)

    huge = Tensor("token_embd.weight", (16384, 8192), BF16, zeros)  # 256 MiB
    write_gguf(tmp_path / "huge.gguf", Weights("huge", {}, {huge.name: huge}))
    assert peak_mebibytes("quantize", tmp_path / "huge.gguf", threads=8) < 150


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
@pytest.mark.parametrize(
    ("name", "setting", "adapted"),
    [("llama", "intermediate_size", "mlp.up_proj"), ("gpt2", "n_inner", "mlp.c_fc")],
)
def test_nor_does_it_for_a_checkpoint_with_an_adapter(tmp_path, name, setting, adapted):
    """Sparse files, whose feed-forward matrices have 128 MiB each. GPT-2's are transposed."""
    model, wide, tall = tiny(name), 1024, 65536
    sizes = {"hidden_size": wide, "n_embd": wide, "head_dim": wide // 4, setting: tall}
    layers = {"num_hidden_layers": 1, "n_layer": 1}
    changes = {k: v for k, v in (sizes | layers).items() if k in model.config or k == setting}
    folder = model.copy(tmp_path / "model", **changes)
    with torch.device("meta"):
        state = build_model(model.config | changes, model.config["model_type"]).named_parameters()
    shapes = {name: tuple(tensor.shape) for name, tensor in state}
    write_sparse(folder / "model.safetensors", shapes)
    module = next(name for name in shapes if adapted in name).removesuffix(".weight")
    (adapter := tmp_path / "adapter").mkdir()
    parts = {f"{module}.lora_A.weight": (4, wide), f"{module}.lora_B.weight": (tall, 4)}
    write_sparse(adapter / "adapter_model.safetensors", parts)
    (adapter / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 4}')
    # Each thread holds a few rows, which are very long here; one whole matrix would be too much.
    assert peak_mebibytes("convert", folder, lora=str(adapter), threads=2) < 170


def write_sparse(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)


def peak_mebibytes(function, source, **options):
    output = source.with_name("q.gguf")
    script = (
        f"from ggufsmith.convert import {function}\n"
        f"{function}({str(source)!r}, {str(output)!r}, type='Q8_0', **{options})\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak = int(peers.run(sys.executable, "-c", script)) / 1024
    shutil.rmtree(source.parent)
    return peak


def test_on_plan_is_told_what_will_be_written(model, out):
    plans = []
    paths = quantize(model, out, type="Q4_K_M", split_max_size="8kB", on_plan=plans.append)
    (planned,) = plans
    assert len(paths) > 1
    assert (planned.paths, planned.types) == (paths, types_in(paths[0]))
    assert planned.size == sum(path.stat().st_size for path in paths)


@pytest.mark.parametrize("size", [4.5e9, np.int64(4_500_000_000)])
def test_a_size_may_be_any_number(model, out, size):
    assert quantize(model, out, size=size, dry_run=True) == [out]


def test_types_may_come_from_an_iterator(tmp_path):
    assert len(convert(tiny().folder, tmp_path, type=iter(["F16", "Q8_0"]), dry_run=True)) == 2


def test_a_name_cannot_leave_the_output_folder(tmp_path):
    paths = convert(tiny().folder, tmp_path, name="owner/mine", dry_run=True)
    assert paths == [tmp_path / "owner-mine-F32.gguf"]


def test_a_file_mostly_of_a_type_that_we_cannot_encode_keeps_it(model, out):
    weights, type = skeleton(model, layers=8), type_with_id(gguf.GGMLQuantizationType.IQ2_XS)

    def retyped(tensor):
        stored = np.zeros((tensor.rows, type.row_bytes(tensor.width)), np.uint8)
        return Tensor(tensor.name, tensor.shape, type, lambda start, stop: stored[start:stop])

    tensors = {n: retyped(t) for n, t in weights.tensors.items() if "blk." in n and t.rows > 1}
    altered_file(model, model, {"general.file_type": None}, tensors)
    quantize(model, out, tensor_types={"token_embd": "Q8_0"})
    assert {types_in(out)[name] for name in tensors} == {"IQ2_XS"}
    quantize(model, out, size="1GB", allow_requantize=True, force=True)
