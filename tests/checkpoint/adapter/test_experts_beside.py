"""An adapter of a mixture's experts and routers, beside its weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ggufsmith.convert import convert, quantize
from support import peers
from support.adapters import logits_with, trained
from support.fusing import fused_file
from support.measures import mean_kl
from support.releases import granite_stacks
from support.running import MOST_KL, file_logits
from support.tiny import IDS, tiny, transformers_logits

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CASES = [
    ("mixtral", {"target_parameters": STACKS}),
    pytest.param("granitemoe", {"target_parameters": STACKS[:1]}, marks=granite_stacks()),
    ("qwen3moe", {"target_parameters": [STACKS[1], "gate.weight"]}),
    ("qwen35moe", {"target_parameters": STACKS}),
    ("gemma4moe", {"target_parameters": STACKS}),
    ("gpt-oss", {"target_parameters": STACKS, "rank_pattern": {STACKS[0]: 3}}),
]


def assert_everywhere(base, folder, wanted):
    assert mean_kl(wanted, base.logits()) > 20 * MOST_KL
    (file,) = convert(base.folder, folder / "lora.gguf", lora=folder, adapter_only=True)
    (merged,) = quantize(base.gguf(), folder / "merged.gguf", lora=file)
    found = {
        "numpy": logits_with(base.gguf(), folder),
        "cpu": logits_with(fused_file(folder / "fused.gguf", base.gguf()), file, "cpu"),
        "merged": file_logits(merged, IDS),
        "llama.cpp": peers.stock_logits(base.gguf(), IDS, lora=file),
    }
    for where, logits in found.items():
        assert mean_kl(wanted, logits) <= MOST_KL, where
    np.testing.assert_array_equal(logits_with(base.gguf(), file, "cpu", threads=3), found["cpu"])


@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_a_lora_for_each_stack(name, settings, tmp_path):
    model = trained(tiny(name), tmp_path, step=0.04, target_modules=[], **settings)
    assert_everywhere(tiny(name), tmp_path, transformers_logits(model, IDS))


def test_a_lora_for_some_experts_with_ranks_of_their_own(tmp_path):
    """As with transformers 4. The truth is a checkpoint with the products added by hand."""
    base, adapter, generator = tiny("mixtral"), {}, torch.Generator().manual_seed(0)
    folder = base.copy(tmp_path / "merged")
    tensors = load_file(folder / "model.safetensors")
    for key, weight in tensors.items():
        if ".experts." in key and ".experts.1." not in key:
            rank = 5 if ".experts.2." in key else 2
            shapes = (rank, weight.shape[1]), (weight.shape[0], rank)
            down, up = (0.05 * torch.randn(shape, generator=generator) for shape in shapes)
            weight += 8 / rank * up @ down
            stem = "base_model.model." + key.removesuffix("weight")
            adapter |= {f"{stem}lora_A.weight": down, f"{stem}lora_B.weight": up}
    save_file(tensors, folder / "model.safetensors")
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    settings = {"r": 2, "lora_alpha": 8, "target_modules": ["w1", "w2", "w3"]}
    settings["rank_pattern"] = {r"experts\.2\.w.": 5}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    wanted = transformers_logits(type(base.model).from_pretrained(folder), IDS)
    assert_everywhere(base, tmp_path, wanted)
