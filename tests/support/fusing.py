"""Files with the fused and scaled matrices that llama.cpp's converter writes."""

import numpy as np

from ggufsmith.container import Tensor, read_gguf
from ggufsmith.quant.codec import floats
from support.running import altered, altered_file

_FORMS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def vector(name, values):
    return {name: Tensor.of(name, np.array(values, np.float32))}


def fused_qkv(weights, kinds=("weight", "bias")):
    changes = {}
    for q in (name for name in weights.tensors if name.endswith("attn_q.weight")):
        for kind in kinds:
            *apart, name = (q.replace("q.weight", f"{x}.{kind}") for x in ("q", "k", "v", "qkv"))
            if apart[0] in weights.tensors:
                values = [floats(t).reshape(t.shape) for t in map(weights.tensors.get, apart)]
                changes |= dict.fromkeys(apart) | vector(name, np.concatenate(values))
    return altered(weights, tensors=changes)


def scaled(weights):
    """The same function, with a factor taken out of each matrix that is multiplied."""
    changes = {}
    for i, (name, tensor) in enumerate(weights.tensors.items()):
        if tensor.rows > 1 and "embd" not in name:
            factor, stem = 0.3 ** (1 + i % 5), name.removesuffix("weight")
            changes |= vector(name, floats(tensor) / factor) | vector(stem + "scale", [factor])
            changes |= vector(stem + "input_scale", [7])
    return altered(weights, tensors=changes)


def fused_file(path, source):
    """A copy of an F32 file."""
    tensors, changes = read_gguf(source).tensors, {}
    for whole, kinds in _FORMS.items():
        for name in (name for name in tensors if name.endswith(f".{kinds[0]}.weight")):
            parts = [tensors[name.replace(kinds[0], kind)] for kind in kinds]
            values = np.concatenate([floats(part).reshape(part.shape) for part in parts], -2)
            fused = Tensor.of(name.replace(kinds[0], whole), values)
            changes |= {fused.name: fused} | {part.name: None for part in parts}
    return altered_file(path, source, tensors=changes)
