"""Gives each matrix the type that makes the best file within a size."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from ggufsmith import arch
from ggufsmith.calibrate import knapsack
from ggufsmith.container import F16, FLOAT_TYPES, NATIVE_TYPES, Tensor, TensorType, Weights
from ggufsmith.container.types import CODEBOOK_TYPES
from ggufsmith.container.values import alignment_of
from ggufsmith.quant.codec import decode, encode
from ggufsmith.quant.mixes import quantizable
from ggufsmith.quantities import round_up

# By matrix: the types that it may take, and the KL divergence that each would add.
Losses = dict[str, dict[TensorType, float]]

# What the same relative error costs in all the layers' matrices of one kind. These are rounded from
# the curvatures of SmolLM2-135M and GPT-2; both tie their embedding, so its own share is a guess.
_SENSITIVITY = {
    "attn_q": 1.0,
    "attn_k": 1.5,
    "attn_v": 3.5,
    "attn_qkv": 6.0,
    "attn_output": 1.0,
    "ffn_gate": 2.0,
    "ffn_up": 3.5,
    "ffn_down": 4.0,
    "token_embd": 1.0,
    "output": 7.0,
}
# Kinds that neither model has, as guessed from the place that each takes in a layer.
_SENSITIVITY |= {"attn_gate": 2.0, "ssm_out": 4.0, "per_layer_token_embd": 1.0}


def smaller_types(tensor: Tensor) -> list[TensorType]:
    """Those that fit its rows and take less room than it does now."""
    return [
        type
        for type in NATIVE_TYPES
        if type == F16 or type not in FLOAT_TYPES
        if tensor.width % type.block_weights == 0
        if type.row_bytes(tensor.width) < tensor.row_bytes
    ]


def guess_losses(weights: Weights, codebooks: bool = True) -> Losses:
    """From names and shapes alone, for a model of any architecture. The codebook types are poor
    without an importance."""
    matrices = {tensor: _kind(tensor) for tensor in weights.tensors.values() if quantizable(tensor)}
    counts = Counter(matrices.values())
    losses = {}
    for tensor, kind in matrices.items():
        sensitivity = sum(map(_sensitivity, arch.FUSED.get(kind, [kind]))) / counts[kind]
        if kind == "token_embd" and "output" not in counts:
            sensitivity += _SENSITIVITY["output"]
        types = [type for type in smaller_types(tensor) if codebooks or type not in CODEBOOK_TYPES]
        smaller = {type: sensitivity * _relative_error(type) for type in types}
        losses[tensor.name] = smaller | {tensor.type: 0.0}
    return losses


def allocate(
    weights: Weights,
    losses: Losses,
    current: Mapping[str, TensorType],
    growth: int,
    bytes_as: Callable[[Tensor, TensorType], int],
) -> dict[str, TensorType]:
    """Types that take at most `growth` bytes more than the current ones; or else the smallest."""
    alignment = alignment_of(weights.metadata)

    def size(name: str, type: TensorType) -> int:
        return round_up(bytes_as(weights.tensors[name], type), alignment)

    items = [
        [knapsack.Option(size(name, type), loss) for type, loss in by_type.items()]
        for name, by_type in losses.items()
    ]
    picks = knapsack.choose(items, growth + sum(size(name, current[name]) for name in losses))
    return {name: list(losses[name])[pick] for name, pick in zip(losses, picks, strict=True)}


def _kind(tensor: Tensor) -> str:
    """Such as "ffn_up", also for a stack of experts, unless that is fused."""
    kind = tensor.name.removesuffix(".weight").rpartition(".")[2]
    return kind if kind in arch.FUSED else kind.removesuffix("_exps")


def _sensitivity(kind: str) -> float:
    plain = kind.removesuffix("_exps").removesuffix("_shexp")
    return _SENSITIVITY.get(plain, max(_SENSITIVITY.values()))


@cache
def _relative_error(type: TensorType) -> float:
    """The squared error over the squared weight, for weights with tails like trained ones."""
    values = np.random.default_rng(0).standard_t(10, (32, 1024)).astype(np.float32)
    return float(np.square(decode(encode(values, type), type) - values).sum() / (values**2).sum())
