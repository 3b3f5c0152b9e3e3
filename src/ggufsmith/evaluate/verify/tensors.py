"""Reads a file's tensors beside the checkpoint's, once, and gathers what they show."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ggufsmith import arch
from ggufsmith.container import BF16, F16, Tensor, TensorType, Weights
from ggufsmith.evaluate.verify import limits
from ggufsmith.evaluate.verify.direction import Direction
from ggufsmith.evaluate.verify.gain import excess_gains
from ggufsmith.evaluate.verify.order import GROUP, Order, keeps_order
from ggufsmith.progress import PhaseProgress
from ggufsmith.quant.codec import floats
from ggufsmith.quant.fingerprint import CALIBRATION_TEXT, narrowed

_LEAST_SIZE = 1e-3  # of a weight, for relative errors: the f16 scales of smaller ones are coarse
_BLOCK_WEIGHTS = 1 << 17  # stays in cache through the pairs of a group
_MERGE_SLACK = 1 / 32  # of the adapter's change: PEFT may work that out in 16 bits


@dataclass
class Findings:
    """Errors are relative to a tensor's size."""

    misfits: list[str] = field(default_factory=list)  # absent, extra, or of another shape
    departures: dict[str, str] = field(default_factory=dict)  # beyond their types' error
    errors: dict[str, float] = field(default_factory=dict)
    sources: dict[str, Tensor] = field(default_factory=dict)
    orders: dict[str, Order] = field(default_factory=dict)
    rescaled: dict[str, float] = field(default_factory=dict)  # by how much its rows are
    unordered: list[TensorType] = field(default_factory=list)  # rounded, but not to the nearest
    direction: Direction | None = None  # if an adapter changes some matrix


def compare_tensors(
    file: Weights, expected: Weights, base: Mapping[str, Tensor], progress: PhaseProgress
) -> Findings:
    """`base` is the model before its adapter was merged, or empty."""
    tensors = arch.unfused(file).tensors
    found = Findings([f"{name} is missing" for name in expected.tensors if name not in tensors])
    is_quantized = any(tensor.type.quantized for tensor in file.tensors.values())
    for done, (name, tensor) in enumerate(tensors.items()):
        progress(done, len(tensors))
        source, before = source_of(name, expected.tensors), source_of(name, base)
        if source is None:
            found.misfits.append(f"{name} is not in the checkpoint")
            continue
        if source.shape != tensor.shape:
            shapes = f"{list(tensor.shape)}, not {list(source.shape)}"
            found.misfits.append(f"{name} has the shape {shapes}")
            continue
        found.sources[name], found.errors[name] = source, 0
        if is_quantized and tensor.rows == 1 and _differ_in_precision(tensor, source):
            continue
        type = _stored_type(tensor, file)
        calibrated = type.quantized and CALIBRATION_TEXT in file.metadata
        if limits.noise(type, source.type):
            if keeps_order(type) and not calibrated:
                found.orders[name] = Order()
            else:
                found.unordered.append(type)
        comparable = before and before.shape == tensor.shape and tensor.rows > 1
        with np.errstate(all="ignore"):  # damage makes any float
            _compare(tensor, type, source, before if comparable else None, calibrated, found)
    return found


def source_of(name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """A file may store a tied head all the same."""
    return tensors.get(name, tensors.get("token_embd.weight") if name == "output.weight" else None)


def _stored_type(tensor: Tensor, file: Weights) -> TensorType:
    """Unfusing multiplies a matrix's factor in, which hides how it was rounded."""
    fused = re.sub(r"attn_[qkv]\.", "attn_qkv.", tensor.name)
    return (file.tensors.get(tensor.name) or file.tensors.get(fused) or tensor).type


def _differ_in_precision(first: Tensor, second: Tensor) -> bool:
    """Whether one is just the other saved in 16 bits, as a merge may leave a trained norm."""
    pairs = itertools.permutations([floats(first), floats(second)])
    return any(np.array_equal(a, narrowed(b, type)) for a, b in pairs for type in (BF16, F16))


def _compare(
    tensor: Tensor,
    type: TensorType,
    source: Tensor,
    before: Tensor | None,
    calibrated: bool,
    found: Findings,
) -> None:
    errors, sizes, gains = np.zeros((3, tensor.rows))  # for each row; the first two are squared
    order = found.orders.get(tensor.name) if tensor.width >= GROUP else None
    for start, stop in tensor.row_blocks(_BLOCK_WEIGHTS):
        held, wanted = floats(tensor, start, stop), floats(source, start, stop)
        error, slack = held - wanted, np.zeros((1, 1), np.float32)
        errors[start:stop], sizes[start:stop] = np.square(error).sum(1), np.square(wanted).sum(1)
        if before and (change := wanted - floats(before, start, stop)).any():
            found.direction = found.direction or Direction()
            found.direction.add(error, change, wanted)
            slack = _MERGE_SLACK * np.sqrt(np.mean(np.square(change), 1, keepdims=True))
        if order:
            order.add(held, wanted, slack)
            gains[start:stop] = excess_gains(error, wanted)
    gains = np.abs(gains[(gains != 0) & (sizes > tensor.width * _LEAST_SIZE**2)])
    if tensor.rows > 1 and len(gains) > tensor.rows / 4:
        found.rescaled[tensor.name] = float(np.median(gains))
    sizes = np.maximum(sizes, tensor.width * _LEAST_SIZE**2)
    found.errors[tensor.name] = whole = float(np.sqrt(errors.sum() / sizes.sum()))
    if calibrated:  # rows make up for each other's errors, so a small one may carry a large one's
        is_wiped = errors == sizes
        sizes = np.where(is_wiped, sizes, np.maximum(sizes, sizes.mean()))
    by_row = np.sqrt(errors / sizes)
    noise, worst = limits.noise(type, source.type), int(by_row.argmax())
    for where, off, limit in (
        (tensor.name, whole, limits.tensor_limit(noise)),
        (f"row {worst} of {tensor.name}", by_row[worst], limits.row_limit(noise)),
    ):
        if not off <= limit:
            said = f"{where} is off by {off:.1e} of its size ({type} allows {limit:.1e})"
            found.departures.setdefault(tensor.name, said)
