"""A tiny gpt-oss as it is published, with its experts in MXFP4."""

import json
from copy import deepcopy
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.tiny import IDS, tiny, transformers_logits


@cache
def packed_gpt_oss():
    """Its folder, and transformers' logits for IDS."""
    plain, generator = tiny("gpt-oss", num_experts_per_tok=4), torch.Generator().manual_seed(0)
    folder, model = plain.copy(plain.folder.with_name("packed")), deepcopy(plain.model)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, least = (experts, outputs, inputs // 32), 123 if "gate_up" in name else 118
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(least, least + 3, shape, generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        model.get_parameter(name).data = values
    save_file(tensors, folder / "model.safetensors")
    config = plain.config | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, transformers_logits(model, IDS)
