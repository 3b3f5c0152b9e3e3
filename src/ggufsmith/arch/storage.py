"""Other ways in which llama.cpp lets a file store a table's tensors: those of one input fused into
one, and a factor for the whole of a matrix beside it.

A matrix's `.input_scale` is accepted and unused, as in llama.cpp: it only serves to round
activations, which the file's function does not include.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from ggufsmith.arch.table import Row
from ggufsmith.arch.transforms import half
from ggufsmith.container import FLOAT_TYPES, Tensor
from ggufsmith.quant.codec import floats

_SCALE, _INPUT_SCALE = ".scale", ".input_scale"
_UNSCALED = ("_embd", "per_layer_model_proj", "ssm_conv1d")
# Beside Q, K and V, which may have biases too.
_FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_FUSED_STACK, _STACKS = "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")
FUSED = _FUSED | {_FUSED_STACK: _STACKS}  # the parts of each, in the order of its rows
FUSED_MATRICES = _FUSED | {"attn_qkv": ("attn_q", "attn_k", "attn_v")}


def as_in_table(rows: Mapping[str, Row], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With factors multiplied in, and fused tensors cut apart. What fits neither form stays as it
    is. Raises ValueError for one that has the name of a form and not its shape."""
    tensors = _stacks_apart(stored)
    for stem, factor in factors(stored).items():
        del tensors[stem + _SCALE]
        tensors[f"{stem}.weight"] = _times(tensors[f"{stem}.weight"], factor)
    for stem in _stems(stored, _INPUT_SCALE):
        del tensors[stem + _INPUT_SCALE]
    for name in rows.keys() & tensors.keys():  # ggml does not tell a vector from a single row
        if tensors[name].shape == (1, *rows[name].shape):
            tensors[name] = replace(tensors[name], shape=rows[name].shape)

    def cut(fused: str, names: list[str]) -> None:
        if fused in tensors and all(name in rows and name not in stored for name in names):
            tensors.update((p.name, p) for p in _cut(tensors.pop(fused), [rows[n] for n in names]))

    for layer in _fused_layers(stored):
        if _apart(layer, "weight")[0] not in rows:
            continue
        if 0 < sum(name in stored for name in _apart(layer, "bias")) < 3:
            raise ValueError(f"{layer}attn_qkv.weight has biases for only some of Q, K and V")
        for kind in ("weight", "bias"):
            cut(f"{layer}attn_qkv.{kind}", _apart(layer, kind))
    for whole, parts in _FUSED.items():
        for layer in _fused_layers(stored, whole):
            cut(f"{layer}{whole}.weight", [f"{layer}{part}.weight" for part in parts])
    return tensors


def as_run(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The matrices as they are, each with the one bias that its product takes before its factor.
    Only a fused stack is cut apart."""
    tensors = _stacks_apart(stored)
    for layer in _fused_layers(stored):
        if biases := [floats(stored[name])[0] for name in _apart(layer, "bias") if name in stored]:
            fused = Tensor.of(f"{layer}attn_qkv.bias", np.concatenate(biases))
            tensors[fused.name] = fused
    for stem, factor in factors(stored).items():
        if bias := tensors.get(f"{stem}.bias"):
            tensors[bias.name] = _times(bias, 1 / factor)
    return tensors


def factors(stored: Mapping[str, Tensor]) -> dict[str, float]:
    """By the matrix's name without ".weight"."""
    found = {}
    for stem in _stems(stored, _SCALE):
        scale = stored[stem + _SCALE]
        is_number = scale.shape == (1,) and scale.type in FLOAT_TYPES
        found[stem] = float(floats(scale)[0, 0]) if is_number else math.nan
        if not 1e-20 < abs(found[stem]) < 1e20:
            raise ValueError(f"{scale.name} is not one number of a size from 1e-20 to 1e20")
    return found


def _stems(stored: Mapping[str, Tensor], ending: str) -> Iterator[str]:
    """Of the matrices that are multiplied, and have a companion with this ending."""
    for stem in (name.removesuffix(ending) for name in stored if name.endswith(ending)):
        matrix = stored.get(f"{stem}.weight")
        is_norm = stem.endswith("ffn_gate_inp") and stored[stem + ending].shape != (1,)
        if matrix and len(matrix.shape) == 2 and not stem.endswith(_UNSCALED) and not is_norm:
            yield stem


def _stacks_apart(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict(stored)
    for layer in _fused_layers(stored, _FUSED_STACK):
        fused, names = f"{layer}{_FUSED_STACK}.weight", [f"{layer}{x}.weight" for x in _STACKS]
        shape = stored[fused].shape
        if len(shape) == 3 and all(shape) and shape[1] % 2 == 0 and not stored.keys() & names:
            stack = tensors.pop(fused)
            tensors |= {name: replace(half(i)(stack), name=name) for i, name in enumerate(names)}
    return tensors


def _fused_layers(stored: Mapping[str, Tensor], fused: str = "attn_qkv") -> list[str]:
    ending = f"{fused}.weight"
    return [name.removesuffix(ending) for name in stored if name.endswith(ending)]


def _apart(layer: str, kind: str) -> list[str]:
    return [f"{layer}attn_{x}.{kind}" for x in "qkv"]


def _times(tensor: Tensor, factor: float) -> Tensor:
    return Tensor.computed(tensor.name, tensor.shape, lambda a, b: floats(tensor, a, b) * factor)


def _cut(fused: Tensor, rows: list[Row]) -> Iterator[Tensor]:
    *tops, total = accumulate((row.shape[0] for row in rows), initial=0)
    if mismatch := Row(fused.name, (), (total, *rows[0].shape[1:])).mismatch(fused, 0):
        raise ValueError(f"{fused.name} {mismatch}")
    return (_outputs(fused, row, top) for row, top in zip(rows, tops, strict=True))


def _outputs(fused: Tensor, row: Row, top: int) -> Tensor:
    if len(row.shape) == 1:
        own = slice(top, top + row.shape[0])
        return Tensor.computed(row.name, row.shape, lambda a, b: floats(fused, a, b)[:, own])

    return replace(fused.row_range(top, row.shape[0]), name=row.name)
