"""An adapter on each family's own kinds of matrices, against the function that PEFT computes."""

import json
from copy import deepcopy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from ggufsmith import Error
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import verify
from support.measures import mean_kl
from support.mxfp4 import packed_gpt_oss
from support.releases import granite_stacks
from support.running import MOST_KL, file_logits
from support.tiny import IDS, tiny, transformers_logits

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
DENSE = ("gemma3", "phi3", "granite", "smollm3", "olmo3", "ministral3", "gptneox")
CASES = [
    *((name, {"target_modules": "all-linear"}) for name in DENSE),
    ("gptneox", {"target_modules": ["lm_head", "embed_in"]}),
    ("mixtral", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    pytest.param(
        "granitemoe",
        {"target_modules": [], "target_parameters": STACKS[:1]},
        marks=granite_stacks(),
    ),
    ("qwen3moe", {"target_modules": "all-linear"}),
    ("qwen3moe", {"target_modules": [], "target_parameters": [STACKS[1], "gate.weight"]}),
    (
        "gpt-oss",
        {"target_parameters": STACKS, "target_modules": [], "rank_pattern": {STACKS[0]: 3}},
    ),
]


def trained(model, folder, **settings):
    """PEFT's logits, with the adapter saved in `folder`."""
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(deepcopy(model), peft.LoraConfig(r=2, **settings)).eval()
    for name, parameter in wrapped.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return transformers_logits(wrapped, IDS)


@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_the_merge_is_pefts_function(name, settings, tmp_path):
    base = tiny(name)
    wanted = trained(base.model, tmp_path, **settings)
    assert mean_kl(wanted, base.logits()) > 100 * MOST_KL
    (path,) = convert(base.folder, tmp_path / "model.gguf", lora=tmp_path)
    assert mean_kl(wanted, file_logits(path, IDS)) <= MOST_KL
    report = verify(path, base.folder, lora=tmp_path, context=16)
    assert report.passed and "applied by PEFT" in report.reference


@pytest.mark.parametrize(
    ("name", "layer", "parts"),
    [
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
        ("qwen3moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_an_adapter_of_transformers_4_has_a_lora_for_each_expert(name, layer, parts, tmp_path):
    """The truth is transformers on a checkpoint with the products added by hand."""
    base, adapter, generator = tiny(name), {}, torch.Generator().manual_seed(0)
    folder = base.copy(tmp_path / "merged")
    tensors = load_file(folder / "model.safetensors")
    for key, weight in tensors.items():
        if f".{layer}." in key:
            shapes = (2, weight.shape[1]), (weight.shape[0], 2)
            down, up = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
            weight += 4 * up @ down
            stem = "base_model.model." + key.removesuffix("weight")
            adapter |= {f"{stem}lora_A.weight": down, f"{stem}lora_B.weight": up}
    save_file(tensors, folder / "model.safetensors")
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": [*parts, "gate"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    wanted = transformers_logits(type(base.model).from_pretrained(folder), IDS)
    (path,) = convert(base.folder, tmp_path / "model.gguf", lora=tmp_path)
    assert mean_kl(wanted, file_logits(path, IDS)) <= MOST_KL < mean_kl(wanted, base.logits())
    assert verify(path, base.folder, lora=tmp_path, context=16).passed


@pytest.mark.parametrize("stacks", [[], STACKS])
def test_mxfp4_stays_where_the_adapter_leaves_it(stacks, tmp_path):
    folder, _ = packed_gpt_oss()
    trained(tiny("gpt-oss").model, tmp_path, target_modules=["v_proj"], target_parameters=stacks)
    (path,) = convert(folder, tmp_path / "model.gguf", lora=tmp_path)
    assert read_gguf(path).tensors["blk.0.ffn_up_exps.weight"].type.quantized == (not stacks)
    assert verify(path, folder, lora=tmp_path, context=16).passed


def test_an_adapter_for_other_experts_is_refused(tmp_path):
    other = tiny("mixtral", num_local_experts=8, num_experts_per_tok=1)
    trained(other.model, tmp_path, target_modules=[], target_parameters=STACKS)
    with pytest.raises(Error, match=r"experts.* has the shapes \[16, "):
        convert(tiny("mixtral").folder, tmp_path / "model.gguf", lora=tmp_path)
