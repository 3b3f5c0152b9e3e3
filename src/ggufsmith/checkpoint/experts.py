"""Between the two ways to save a layer's experts: a matrix each, or two stacks for them all."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ggufsmith.arch.transforms import joined
from ggufsmith.checkpoint.names import bare
from ggufsmith.container import FLOAT_TYPES, Tensor
from ggufsmith.errors import Error

# Each stack, with the matrices that one expert has in it.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
ONE_EXPERT = re.compile(r"(?P<layer>.*\.experts)\.(?P<index>\d{1,9})\.(?P<part>\w+)(?:\.weight)?")
_STACK_OF = {part: stack for stack, parts in _STACKS.items() for part in parts}


def in_stacks(tensors: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """Nothing is read: a stack's rows come from its experts' own."""
    found = defaultdict[str, dict[tuple[int, str], Tensor]](dict)
    others = {}
    for name, tensor in tensors.items():
        if (own := ONE_EXPERT.fullmatch(bare(name))) and own["part"] in _STACK_OF:
            stack = f"{own['layer']}.{_STACK_OF[own['part']]}"
            found[stack][int(own["index"]), own["part"]] = tensor
        else:
            others[name] = tensor
    for name in found.keys() & map(bare, others):
        cause = f"has {name} both as a stack and expert by expert"
        raise Error(cause, "save the model again, into an empty folder", file=source)
    return others | {f"model.{name}": _stacked(name, own, source) for name, own in found.items()}


def apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse, from bare names to bare names."""
    result = {}
    for name, tensor in tensors.items():
        layer, _, stack = name.rpartition(".")
        if not (layer.endswith(".experts") and stack in _STACKS and len(tensor.shape) == 3):
            result[name] = tensor
            continue
        rows = tensor.shape[1] // len(_STACKS[stack])
        for index, expert in enumerate(tensor.matrices()):
            for place, part in enumerate(_STACKS[stack]):
                own = f"{layer}.{index}.{part}.weight"
                result[own] = replace(expert.row_range(place * rows, rows), name=own)
    return result


def _stacked(name: str, matrices: Mapping[tuple[int, str], Tensor], source: object) -> Tensor:
    layer, _, stack = name.rpartition(".")
    count, first, ordered = 1 + max(matrices)[0], matrices[min(matrices)], []
    for place in ((index, part) for index in range(count) for part in _STACKS[stack]):
        if (matrix := matrices.get(place)) is None:
            cause = f"expert {place[0]} of {layer} lacks its {place[1]}"
            raise Error(cause, "download or save the model again", file=source)
        is_matrix = len(matrix.shape) == 2 and all(matrix.shape) and matrix.type in FLOAT_TYPES
        if not is_matrix or matrix.shape != first.shape:
            cause = f"{matrix.name} has the shape {list(matrix.shape)}, which fits no stack"
            raise Error(cause, "download or save the model again, gathered", file=source)
        ordered.append(matrix)
    return replace(joined(ordered, count), name=f"model.{name}")
