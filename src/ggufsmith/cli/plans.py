"""Prints a planned file: its tensors' types, and the memory that it will take."""

import re
import shlex
from typing import TYPE_CHECKING

from ggufsmith.cli.output import print_table
from ggufsmith.errors import printable
from ggufsmith.quantities import human_bytes

if TYPE_CHECKING:
    from ggufsmith.container import TensorType
    from ggufsmith.convert.output import Output


def print_plan(output: "Output") -> None:
    """One line for all the layers' tensors that have the same name, shape and type."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, tensor in output.weights.tensors.items():
        choice, layer = output.choices[name], re.match(r"blk\.(\d+)\.", name)
        row = (
            f"blk.*.{name[layer.end() :]}" if layer else name,
            " x ".join(map(str, tensor.shape)),
            choice.type.name,
            human_bytes(tensor.bytes_as(choice.type)),
            "" if choice.type == choice.wanted else _why_not(choice.wanted, tensor.width),
        )
        alike.setdefault(row, []).extend(layer.groups() if layer else ())
    size, bits = output.size, output.bits_per_weight
    shards = f" in {len(output.paths)} shards" if len(output.paths) > 1 else ""
    print(f"{printable(str(output.path))}: {size:,} bytes{shards}, {bits:.2f} bits a weight")
    names = list(dict.fromkeys(row[0] for row in alike))
    rows = sorted(alike, key=lambda row: names.index(row[0]))
    print_table([(*row[:4], _ranges(alike[row]), row[4]) for row in rows], "  ")
    print_memory(output)


def print_memory(output: "Output") -> None:
    """How a file that was made to fit spends its memory."""
    if output.limit is None:
        return
    from ggufsmith.convert.fitting import MemoryLimit

    if not isinstance(limit := output.limit, MemoryLimit):
        return
    needs, path = limit.footprint(output), printable(shlex.quote(str(output.paths[0])))
    cache_type = limit.cache_type.name.lower()
    print(f"\n{path} runs in {human_bytes(needs.total)} of the {human_bytes(limit.most_bytes)}:")
    rows = [
        ("weights", needs.weights, f"{output.bits_per_weight:.2f} bits each"),
        ("KV cache", needs.cache, f"{limit.context:,} tokens in {cache_type}"),
        ("working space", needs.working, ""),
        ("the program", needs.program, ""),
    ]
    print_table([(name, human_bytes(size), note) for name, size, note in rows], "  ")
    quantized = f" --cache-type {cache_type}" if limit.cache_type.quantized else ""
    print(f"To stay within that, run it with --context {limit.context}{quantized}")


def _why_not(wanted: "TensorType", width: int) -> str:
    return f"not {wanted}: rows of {width} are no multiple of {wanted.block_weights}"


def _ranges(layers: list[str]) -> str:
    numbers = set(map(int, layers))
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    runs = [f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True)]
    return f"in {','.join(runs)}" if runs else ""
