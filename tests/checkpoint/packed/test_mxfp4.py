"""gpt-oss's experts stay in MXFP4, bit for bit."""

import pytest
from safetensors.torch import load_file, save_file

from ggufsmith import Error
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert, quantize
from ggufsmith.evaluate.verify import verify
from support import peers
from support.measures import mean_kl
from support.mxfp4 import packed_gpt_oss
from support.running import MOST_KL, file_logits
from support.tiny import IDS, PROSE


def types_of_stacks(path):
    return {t.type.name for t in read_gguf(path).tensors.values() if len(t.shape) == 3}


def test_by_default_nothing_is_lost(tmp_path, caplog):
    folder, wanted = packed_gpt_oss()
    (path,) = convert(folder, tmp_path / "model.gguf")
    assert "lost" not in caplog.text
    assert types_of_stacks(path) == {"MXFP4"}
    assert mean_kl(wanted, file_logits(path, IDS)) <= 1e-9
    # Both round the experts' inputs to 8 bits.
    theirs = mean_kl(wanted, peers.stock_logits(path, IDS, build="llama"))
    assert mean_kl(wanted, file_logits(path, IDS, "cpu")) <= 1.5 * theirs <= 1e-2
    report = verify(path, folder, context=48)
    assert report.passed and "decoded by transformers" in report.reference


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"type": "Q4_K_M"}, "MXFP4"),
        ({"type": "Q8_0"}, "MXFP4"),
        ({"type": "Q4_0", "calibrate": PROSE, "calibration_tokens": 512}, "MXFP4"),
        ({"size": "200kB"}, "MXFP4"),
        ({"type": "Q5_0", "allow_requantize": True}, "Q5_0"),
        ({"type": "F32"}, "F32"),
    ],
)
def test_only_floats_or_a_request_replace_it(options, expected, tmp_path):
    folder, wanted = packed_gpt_oss()
    (direct,) = convert(folder, tmp_path / "direct.gguf", **options)
    (later,) = quantize(*convert(folder, tmp_path / "a.gguf"), tmp_path / "b.gguf", **options)
    assert types_of_stacks(direct) == types_of_stacks(later) == {expected}
    assert expected != "F32" or mean_kl(wanted, file_logits(direct, IDS, "cpu")) <= MOST_KL


@pytest.mark.parametrize("change", [lambda x: None, lambda x: x[:2], lambda x: x.float()])
def test_scales_that_do_not_fit_are_refused(change, tmp_path):
    folder, name = packed_gpt_oss()[0], "model.layers.1.mlp.experts.down_proj_scales"
    for file in folder.glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = change(tensors[name])
    save_file({k: x for k, x in tensors.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(Error, match=r"layers\.1\.mlp\.experts, which is quantized with MXFP4"):
        convert(tmp_path, tmp_path / "model.gguf")
