"""GGUF files with a model's keys and tensor names but a few random rows: enough to quantize."""

import numpy as np

from ggufsmith.calibrate.imatrix import write_imatrix
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.container.writer import write_gguf


def skeleton(
    path, architecture="llama", layers=2, width=256, ffn=512, kv_heads=2, experts=0, tied=False
):
    """`kv_heads`, of eight heads, may be a list; a layer with none has no attention."""
    metadata = {"general.architecture": architecture}
    keys = {
        "context_length": 64,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": ffn,
        "attention.head_count": 8,
        "attention.head_count_kv": np.array(kv_heads, np.uint32)[()],
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    keys |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}

    shapes = {"token_embd": (20, width), "output_norm": (width,)}
    shapes |= {} if tied else {"output": (20, width)}
    shapes |= {"position_embd": (4, width)} if architecture == "gpt2" else {}
    for i, count in enumerate(np.broadcast_to(kv_heads, layers)):
        attention = ["qkv"] if architecture == "gpt2" else ["q", "k", "v"] if count else []
        layer = {f"attn_{name}": (2, width) for name in [*attention, "output"]}
        layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
        if experts:
            layer["ffn_gate_inp"] = (experts, width)
            layer |= {"ffn_up_exps": (experts, 3, width), "ffn_down_exps": (experts, 3, ffn)}
        else:
            layer |= {"ffn_up": (3, width), "ffn_down": (3, ffn)}
        shapes |= {f"blk.{i}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = [Tensor.of(f"{n}.weight", rng.normal(0, 0.05, shape)) for n, shape in shapes.items()]
    weights = Weights(str(path), metadata, {tensor.name: tensor for tensor in tensors})
    write_gguf(path, weights)
    return weights


def random_importance(weights):
    """For the layers' matrices, as llama-imatrix would cover them."""
    rng = np.random.default_rng(1)
    return {
        name: rng.lognormal(0, 2, (*tensor.shape[:-2], tensor.width)).astype(np.float32)
        for name, tensor in weights.tensors.items()
        if name.startswith("blk.") and tensor.rows > 1
    }


def imatrix_file(path, importance):
    write_imatrix(path, importance, dict.fromkeys(importance, np.ones(1)), 1, 1, "random")
    return path
