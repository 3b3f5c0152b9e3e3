"""`convert` and `quantize`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ggufsmith.cli.options import Force, Model, Source, Threads
from ggufsmith.cli.output import human_bytes, print_table, progress_bar

_TYPE = Option("-t", "--type", metavar="TYPE[,TYPE...]", help="Such as F16, Q8_0 or Q4_K_M.")
Output = Annotated[
    str | None,
    Option("-o", "--output", metavar="PATH", help="A file; for several types, a folder."),
]


def convert(
    source: Source,
    type: Annotated[str | None, _TYPE] = None,
    output: Output = None,
    revision: Annotated[str | None, Option(help="A repo's branch, tag or commit.")] = None,
    force: Force = False,
    threads: Threads = None,
) -> None:
    """Convert a checkpoint to GGUF. With no type, nothing is lost."""
    from ggufsmith.convert import convert

    with progress_bar() as progress:
        paths = convert(
            source,
            output,
            revision=revision,
            type=type,
            force=force,
            threads=threads,
            progress=progress,
        )
    _print_files(paths)


def quantize(
    model: Model,
    type: Annotated[str, _TYPE],
    output: Output = None,
    force: Force = False,
    threads: Threads = None,
) -> None:
    """Quantize a GGUF file of any architecture."""
    from ggufsmith.convert import quantize

    with progress_bar() as progress:
        paths = quantize(model, output, type=type, force=force, threads=threads, progress=progress)
    _print_files(paths)


def _print_files(paths: list[Path]) -> None:
    print_table([(path, human_bytes(path.stat().st_size)) for path in paths])
