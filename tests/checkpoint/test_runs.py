"""A folder that a trainer named takes the name of its run."""

from pathlib import Path

import pytest

from ggufsmith.checkpoint.runs import folder_name
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from support.adapters import trained
from support.tiny import tiny


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("/a/run/checkpoint-16", "run-step16"),
        ("/a/run/checkpoints/checkpoint_000016", "run-step16"),
        ("/a/run/global_step_16/actor/huggingface", "run-step16"),
        ("/a/run/checkpoint-16/global_step16", "run-step16"),
        ("/a/run/checkpoint-16/merged", "run-step16"),
        ("/a/run/epoch_2", "run-epoch2"),
        ("/a/run/final_merged_checkpoint", "run"),
        ("/a/run/checkpoint-final", "run"),
        ("/a/run/other/../checkpoint-16", "run-step16"),
        (f"/a/models--owner--run/snapshots/{'0' * 40}/checkpoint-16", "run-step16"),
        ("/a/run/step-3.5-flash", "step-3.5-flash"),
        ("/a/run/llama-merged", "llama-merged"),
        ("/a/checkpoints/llama", "llama"),
        ("/a/Downloads/checkpoint-16", "checkpoint-16"),
        ("/home/someone/merged", "merged"),
        ("/checkpoints/checkpoint-16", "checkpoint-16"),
    ],
)
def test_names(folder, name):
    assert folder_name(Path(folder)) == name


def test_a_full_model_and_an_adapter_from_inside_the_run(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    tiny().copy(tmp_path / "run" / "checkpoint-16")
    trained(tiny(), tmp_path / "run" / "checkpoint-32")
    monkeypatch.chdir(tmp_path / "run" / "checkpoint-16")
    for source, name in ((".", "run-step16"), ("../checkpoint-32", "run-step32")):
        (path,) = convert(source, tmp_path)
        assert path.name == f"{name}-F32.gguf"
        assert read_gguf(path).metadata["general.name"] == name
    (alone,) = convert("../checkpoint-32", tmp_path, adapter_only=True)
    assert alone.name.startswith("run-step32-")
