"""The files that llama.cpp's own converter writes run here as they do there."""

import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import verify
from support import peers
from support.measures import mean_kl
from support.mxfp4 import packed_gpt_oss
from support.running import MOST_KL, file_logits
from support.tiny import IDS, tiny

# The settings at which that converter drops nothing.
FAMILIES = {
    "gemma3": {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32},
    "gptneox": {"rotary_emb_base": 10000},
    "olmo3": {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    **{name: {} for name in ("phi3", "granite", "granitemoe", "smollm3", "olmo2", "ministral3")},
    **{name: {} for name in ("mixtral", "qwen3moe", "gpt-oss", "gemma4", "gemma4moe")},
    **{name: {"mtp_num_hidden_layers": 1} for name in ("qwen35", "qwen35moe")},
}


def add_spare_tensors(folder, name):
    """As the published models have them: Qwen3.5's draft layer, and Gemma 4's unused keys."""
    held = load_file(folder / "model.safetensors")

    def layer(old, new, part=""):
        own = (x for x in held if f".layers.{old}.{part}" in x)
        return {new + x.partition(f".layers.{old}.")[2]: held[x] for x in own}

    if name.startswith("qwen35"):
        held |= layer(1, "mtp.layers.0.") | {"mtp.fc.weight": np.ones((64, 128), np.float32)}
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            held[f"mtp.{norm}.weight"] = np.ones(64, np.float32)
    if name == "gemma4":
        held |= layer(0, "model.layers.2.", "self_attn.k") | layer(
            0, "model.layers.2.", "self_attn.v"
        )
    save_file(held, folder / "model.safetensors")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    own = {
        name: tiny(name, **x).copy(tmp_path_factory.mktemp(name)) for name, x in FAMILIES.items()
    }
    for name, folder in own.items():
        add_spare_tensors(folder, name)
    driver = Path(peers.__file__).with_name("their_converter.py")
    peers.run(sys.executable, driver, peers.source(), *own.values(), packed_gpt_oss()[0])
    return own


@pytest.mark.parametrize("name", FAMILIES)
def test_their_file_gives_transformers_logits(name, folders):
    path, model = folders[name] / "theirs.gguf", tiny(name, **FAMILIES[name])
    for backend in ("numpy", "cpu"):
        assert mean_kl(model.logits(), file_logits(path, IDS, backend)) <= MOST_KL
    checks = {check.name: check for check in verify(path, folders[name], context=16).checks}
    assert [checks[x].detail for x in ("keys", "tensors", "logits") if not checks[x].passed] == []


def test_mxfp4_is_repacked_to_the_bytes_that_they_write(folders, tmp_path):
    folder, _ = packed_gpt_oss()
    ours = read_gguf(*convert(folder, tmp_path / "ours.gguf")).tensors
    theirs = read_gguf(folder / "theirs.gguf").tensors
    stacks = [name for name, tensor in theirs.items() if tensor.type.name == "MXFP4"]
    assert len(stacks) == 6
    for name in stacks:
        np.testing.assert_array_equal(ours[name].stored(), theirs[name].stored())
