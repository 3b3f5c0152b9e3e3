"""An adapter GGUF, as llama.cpp's `--lora` reads it.

A matrix NAME has the tensors NAME.lora_a, [rank, inputs], and NAME.lora_b, [outputs, rank], whose
product is multiplied by alpha / rank, or by 1 if alpha is 0. An embedding's lora_a is [tokens,
rank], and its lora_b [width, rank].
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ggufsmith.arch.adapted import ADAPTER
from ggufsmith.arch.transforms import transposed
from ggufsmith.checkpoint.adapter.changes import EMBEDDING, Changes
from ggufsmith.checkpoint.adapter.matrices import scaled
from ggufsmith.container import Metadata, Tensor, Weights, scalar
from ggufsmith.errors import Error, listed, warn
from ggufsmith.graph import LowRank

_KIND, _ALPHA = "adapter.type", "adapter.lora.alpha"
_KNOWN_KEYS = (_KIND, _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix")
_A, _B = ".lora_a", ".lora_b"
_CONVERT_AGAIN = "convert it again, with `ggufsmith convert ADAPTER --adapter-only`"


def adapter_keys(architecture: str, alpha: float) -> Metadata:
    return {
        "general.architecture": architecture,
        "general.type": ADAPTER,
        _KIND: "lora",
        _ALPHA: alpha,
    }


def adapter_tensors(products: Mapping[str, LowRank], alpha: float) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, (down, up) in products.items():
        up = scaled(up, up.width / alpha if alpha else 1)
        a, b = (up, transposed(down)) if name.endswith(EMBEDDING) else (down, up)
        tensors |= {name + _A: a, name + _B: b}
    return {name: replace(tensor, name=name) for name, tensor in tensors.items()}


def read_changes(file: Weights, name: str) -> Changes:
    """`name` serves if the file has none of its own."""
    _check_keys(file)
    alpha = scalar(file, _ALPHA, float) or 0
    if not math.isfinite(alpha):
        raise Error(f"{_ALPHA} is {alpha}", _CONVERT_AGAIN, file=file.source)
    products, norms = {}, {}
    for own, tensor in file.tensors.items():
        if not tensor.type.holds_weights or 0 in tensor.shape:
            raise Error(f"{own} is empty or holds no weights", _CONVERT_AGAIN, file=file.source)
    for own, tensor in file.tensors.items():
        if own.endswith((_A, _B)):
            products[own[: -len(_A)]] = _product(file, own[: -len(_A)], alpha)
        elif own.endswith("_norm.weight"):
            norms[own] = tensor
        else:
            raise Error(f"{own} is no part of a LoRA", _CONVERT_AGAIN, file=file.source)
    if not file.tensors:
        raise Error("the adapter holds no tensors", _CONVERT_AGAIN, file=file.source)
    if norms:
        warn(f"{file.source}: using its {listed(list(norms), 2)}, which llama.cpp passes over")
    return Changes(file.source, scalar(file, "general.name", str) or name, products, norms)


def _check_keys(file: Weights) -> None:
    if scalar(file, "general.type", str) != ADAPTER:
        way_out = "give --lora a PEFT adapter, or a file from `ggufsmith convert --adapter-only`"
        raise Error("is no adapter", way_out, file=file.source)
    if (kind := scalar(file, _KIND, str)) != "lora":
        cause = f"{_KIND} is {kind!r:.40}, which is not implemented"
        raise Error(cause, "use a LoRA", file=file.source)
    for key, value in file.metadata.items():  # such as the tokens that turn an aLoRA on
        is_off = isinstance(value, bool | np.bool_) and not value
        if key.startswith("adapter.") and key not in _KNOWN_KEYS and not is_off:
            raise Error(f"{key:.80} is not implemented", "run it in llama.cpp", file=file.source)


def _product(file: Weights, name: str, alpha: float) -> LowRank:
    a, b = file.tensors.get(name + _A), file.tensors.get(name + _B)
    if not (a and b):
        raise Error(f"{name} lacks its lora_a or lora_b", _CONVERT_AGAIN, file=file.source)
    a, b = (replace(t, shape=(1, t.width)) if len(t.shape) == 1 else t for t in (a, b))
    is_table = name.endswith(EMBEDDING)
    rank = a.width if is_table else a.shape[-2]
    if len(a.shape) > 3 - is_table or a.shape[:-2] != b.shape[:-2] or rank != b.width:
        cause = f"the factors of {name}, {list(a.shape)} and {list(b.shape)}, make no product"
        raise Error(cause, _CONVERT_AGAIN, file=file.source)
    down, up = (transposed(b), a) if is_table else (a, b)
    return LowRank(scaled(down, 1), scaled(up, alpha / rank if alpha else 1))
