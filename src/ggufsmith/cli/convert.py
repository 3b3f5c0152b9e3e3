"""`convert` and `quantize`."""

import atexit
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ggufsmith.cli.options import (
    Backend,
    Device,
    Force,
    Model,
    Revision,
    SplitMaxSize,
    Threads,
    named_model,
    with_options,
)
from ggufsmith.cli.output import print_sizes, print_table, progress_bar
from ggufsmith.errors import Error, printable
from ggufsmith.quantities import human_bytes

if TYPE_CHECKING:
    from ggufsmith.container import TensorType
    from ggufsmith.convert.output import Output
    from ggufsmith.files import StrPath


def _shared_options(
    type: Annotated[
        str | None,
        Option("-t", "--type", metavar="TYPE[,TYPE...]", help="Such as F16, Q8_0 or Q4_K_M."),
    ] = None,
    size: Annotated[
        str | None,
        Option(metavar="SIZE[,SIZE...]", help="In place of -t: the best file within, say, 4.5GB."),
    ] = None,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="PATH", help="A file; for several types, a folder."),
    ] = None,
    tensor_types: Annotated[
        list[str] | None,
        Option(
            "--tensor-type",
            metavar="PATTERN=TYPE",
            help="A type for some tensors, such as 'blk.0.ffn_*=Q8_0'. May be repeated.",
        ),
    ] = None,
    imatrix: Annotated[
        Path | None, Option(metavar="FILE", help="An importance matrix, ours or llama.cpp's.")
    ] = None,
    calibrate: Annotated[
        str | None,
        Option(metavar="TEXT", help="Lose less, by running the model on a text file, or `self`."),
    ] = None,
    calibration_tokens: Annotated[
        int | None, Option(metavar="N", help="How much of that text; by default 16384.")
    ] = None,
    effort: Annotated[
        str | None,
        Option(metavar="normal|high", help="high adds text that the model writes; 4 times slower."),
    ] = None,
    backend: Backend = None,
    device: Device = None,
    strict: Annotated[
        bool, Option("--strict", help="Refuse where a row length would force a larger type.")
    ] = False,
    split_max_size: SplitMaxSize = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show each tensor's type and the exact size; write nothing.")
    ] = False,
    force: Force = False,
    threads: Threads = None,
) -> None:
    """The options of both commands, under the names that the Python functions take."""


@with_options(_shared_options)
def convert(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A checkpoint folder or a Hugging Face repo id.")
    ],
    revision: Revision = None,
    layout: Annotated[
        str,
        Option(
            metavar="stock|native",
            help="stock runs in llama.cpp; native writes GPT-J and OPT under their own names.",
        ),
    ] = "stock",
    lora: Annotated[
        str | None,
        Option(metavar="ADAPTER", help="An adapter to merge: PEFT's, or an adapter GGUF."),
    ] = None,
    name: Annotated[str | None, Option(help="The model's name; by default, the source's.")] = None,
    adapter_only: Annotated[
        bool, Option("--adapter-only", help="Write an adapter alone, for llama.cpp's --lora.")
    ] = False,
    **options: Any,
) -> None:
    """Convert a checkpoint to GGUF. With no type, nothing is lost."""
    from ggufsmith.convert import convert

    naming = {"revision": revision, "layout": layout, "lora": lora, "name": name}
    _run(convert, source, adapter_only=adapter_only, **naming, **options)


@with_options(_shared_options)
def quantize(
    model: Model,
    allow_requantize: Annotated[
        bool, Option("--allow-requantize", help="Quantize tensors that are quantized already.")
    ] = False,
    lora: Annotated[
        str | None,
        Option(metavar="ADAPTER", help="An adapter to merge: PEFT's, or an adapter GGUF."),
    ] = None,
    **options: Any,
) -> None:
    """Quantize a GGUF file of any architecture."""
    from ggufsmith.convert import quantize

    if not (options["type"] or options["tensor_types"] or options["size"] or lora):
        raise Error("name a type with -t, such as Q4_K_M, or a --size", file=model)
    _run(quantize, named_model(model), allow_requantize=allow_requantize, lora=lora, **options)


def _run(function: Callable[..., list[Path]], model: "StrPath", **options: Any) -> None:
    atexit.register(gc.freeze)  # or Python spends its last tenth of a second looking for cycles
    options["tensor_types"] = _by_pattern(options["tensor_types"] or [])
    if options["dry_run"]:
        function(model, on_plan=_print_plan, **options)
        return
    with progress_bar() as progress:
        paths = function(model, progress=progress, **options)
    print_sizes(paths)


def _by_pattern(arguments: list[str]) -> dict[str, str]:
    types: dict[str, str] = {}
    for argument in arguments:
        pattern, _, type = argument.rpartition("=")
        if not pattern:
            raise Error(f"--tensor-type {argument}: expected PATTERN=TYPE, such as attn_v=Q8_0")
        types.setdefault(pattern, type)
    return types


def _print_plan(output: "Output") -> None:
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


def _why_not(wanted: "TensorType", width: int) -> str:
    return f"not {wanted}: rows of {width} are no multiple of {wanted.block_weights}"


def _ranges(layers: list[str]) -> str:
    numbers = set(map(int, layers))
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    runs = [f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True)]
    return f"in {','.join(runs)}" if runs else ""
