"""An old file's numbers and tensors as Llama or GPT-J. Weights are copied, never encoded again."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.container import F32, Tensor, Weights
from ggufsmith.errors import Error, listed, warn
from ggufsmith.legacy.old_file import OldFile
from ggufsmith.quant.codec import floats

# Meta's names. Its Q and K already have their rotary pairs side by side, as GGUF's do.
_LLAMA_NAMES = {
    "tok_embeddings": "token_embd",
    "norm": "output_norm",
    "output": "output",
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
_LLAMA_1 = {"context": 2048, "epsilon": 1e-6, "rope_base": 10000.0}
_LLAMA_2 = {"context": 4096, "epsilon": 1e-5, "rope_base": 10000.0}
_GPTJ = {"epsilon": 1e-5}


def old_weights(old: OldFile, layout: str, given: Collection[str]) -> Weights:
    """All but the tokenizer. `given` names the assumed values that the caller will replace."""
    config, tensors, kind, defaults = _gptj(old) if old.is_gptj else _llama(old)
    if assumed := [
        f"--{name.replace('_', '-')} {value:g}"
        for name, value in defaults.items()
        if name not in given
    ]:
        warn(f"{old.source}: {old.format} lacks these, so assuming {kind}'s: {' '.join(assumed)}")
    architecture = arch.from_config(Config(old.source, config), layout)
    ordered = {}
    for row in architecture.table():
        if old.is_gptj and all(name in tensors for name in row.sources):
            sources = [tensors.pop(name) for name in row.sources]
            fits = all(source.shape[0] % architecture.head_width == 0 for source in sources)
            tensors[row.name] = row.transform(*sources) if row.transform and fits else sources[0]
        if tensor := tensors.pop(row.name, None):
            ordered[row.name] = replace(_widened(tensor), name=row.name)
    if tensors:
        cause = f"{listed(list(tensors))} is no part of {kind}"
        raise Error(cause, "convert the checkpoint", file=old.source)
    if (embedding := ordered.get("token_embd.weight")) and embedding.rows != len(old.tokens):
        cause = f"has {len(old.tokens)} tokens and {embedding.rows} embedding rows"
        raise Error(cause, "convert the checkpoint", file=old.source)
    metadata = architecture.metadata() | {
        f"{architecture.name}.vocab_size": len(old.tokens),
        "general.type": "model",
        "general.name": Path(old.source).stem,
        "general.file_type": old.file_type,
        "general.quantization_version": 2,
    }
    return Weights(old.source, metadata, ordered)


# A config.json, the tensors, what to call the model, and defaults for what the file lacks.
OldModel = tuple[dict[str, Any], dict[str, Tensor], str, dict[str, float]]


def _llama(old: OldFile) -> OldModel:
    _, width, _, heads, layers, _ = old.numbers
    keys, gate = (_tensor(old, f"layers.0.{n}.weight") for n in ("attention.wk", "feed_forward.w1"))
    if _tensor(old, "tok_embeddings.weight").width < width:
        cause = "this is one part of a model whose matrices were cut across several files"
        way_out = "use a later copy in one file, or convert the checkpoint"
        raise Error(cause, way_out, file=old.source)
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": gate.rows,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.rows * heads // max(1, width),
    }
    tensors = {}
    for name, tensor in old.tensors.items():
        parts = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*)\.weight", name)
        if parts and parts[2] in _LLAMA_NAMES:
            name = f"blk.{parts[1]}." * bool(parts[1]) + f"{_LLAMA_NAMES[parts[2]]}.weight"
        tensors[name] = tensor
    tensors.pop("rope.freqs", None)
    # Llama 2 came after the last change of format, and only it shares KV heads. Of the sizes that
    # both have, 7B and 13B, a file does not tell which it is.
    is_llama_2 = keys.rows < width or (old.format == "ggjt v3" and layers < 60)
    kind, usual = ("Llama 2", _LLAMA_2) if is_llama_2 else ("LLaMA 1", _LLAMA_1)
    config |= {"max_position_embeddings": usual["context"], "rms_norm_eps": usual["epsilon"]}
    return config | {"rope_theta": usual["rope_base"]}, tensors, kind, usual


def _gptj(old: OldFile) -> OldModel:
    _, context, width, heads, layers, rotated = old.numbers
    up = _tensor(old, "transformer.h.0.mlp.fc_in.weight")
    if up.width != width and up.rows == width:
        cause = "this is the earliest GPT-J format, with transposed matrices"
        raise Error(cause, "use a later copy, or convert the checkpoint", file=old.source)
    config = {
        "model_type": "gptj",
        "n_positions": context,
        "n_embd": width,
        "n_head": heads,
        "n_layer": layers,
        "n_inner": up.rows,
        "rotary_dim": rotated,
        "layer_norm_epsilon": _GPTJ["epsilon"],
    }
    return config, dict(old.tensors), "GPT-J", _GPTJ


def _tensor(old: OldFile, name: str) -> Tensor:
    if name not in old.tensors:
        cause = f"has no {name}, and of the old formats only Llama's and GPT-J's are known"
        raise Error(cause, "convert the checkpoint", file=old.source)
    return old.tensors[name]


def _widened(tensor: Tensor) -> Tensor:
    """llama.cpp takes vectors only as F32."""
    if len(tensor.shape) > 1 or tensor.type == F32:
        return tensor
    return Tensor.of(tensor.name, floats(tensor)[0])
