"""Files with the fused matrices that llama.cpp's converter writes."""

import numpy as np

from ggufsmith.container import Tensor, read_gguf
from ggufsmith.quant.codec import floats
from support.running import altered_file

_FORMS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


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
