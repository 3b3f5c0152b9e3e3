"""`convert` and `quantize`."""

import atexit
import gc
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
from ggufsmith.cli.output import print_sizes, progress_bar
from ggufsmith.cli.plans import print_memory, print_plan
from ggufsmith.errors import Error

if TYPE_CHECKING:
    from ggufsmith.convert.output import Output
    from ggufsmith.files import StrPath


def _shared_options(
    type: Annotated[
        str | None,
        Option("-t", "--type", metavar="TYPE[,TYPE...]", help="Such as F16, Q8_0 or Q4_K_M."),
    ] = None,
    size: Annotated[
        str | None,
        Option(metavar="SIZE[,SIZE...]", help="The best file of at most, say, 4.5GB."),
    ] = None,
    fit: Annotated[
        str | None,
        Option(metavar="SIZE[,SIZE...]", help="The best file that runs in, say, 8GB of memory."),
    ] = None,
    context: Annotated[
        int | None, Option(metavar="N", help="With --fit: the tokens to hold; by default 4096.")
    ] = None,
    cache_type: Annotated[
        str | None, Option(metavar="TYPE", help="With --fit: the KV cache's, f16 or q8_0.")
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
    stream: Annotated[
        bool, Option("--stream", help="Read a repo's weights as they are needed, and keep none.")
    ] = False,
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
    _run(convert, source, adapter_only=adapter_only, stream=stream, **naming, **options)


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

    if not (lora or any(options[name] for name in ("type", "tensor_types", "size", "fit"))):
        raise Error("name a type with -t, such as Q4_K_M, or a --size, or --fit", file=model)
    _run(quantize, named_model(model), allow_requantize=allow_requantize, lora=lora, **options)


def _run(function: Callable[..., list[Path]], model: "StrPath", **options: Any) -> None:
    atexit.register(gc.freeze)  # or Python spends its last tenth of a second looking for cycles
    options["tensor_types"] = _by_pattern(options["tensor_types"] or [])
    if options["dry_run"]:
        function(model, on_plan=print_plan, **options)
        return
    outputs: list[Output] = []
    with progress_bar() as progress:
        paths = function(model, progress=progress, on_plan=outputs.append, **options)
    print_sizes(paths)
    for output in outputs:
        print_memory(output)


def _by_pattern(arguments: list[str]) -> dict[str, str]:
    types: dict[str, str] = {}
    for argument in arguments:
        pattern, _, type = argument.rpartition("=")
        if not pattern:
            raise Error(f"--tensor-type {argument}: expected PATTERN=TYPE, such as attn_v=Q8_0")
        types.setdefault(pattern, type)
    return types
