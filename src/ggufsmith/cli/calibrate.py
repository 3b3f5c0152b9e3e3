"""`calibrate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ggufsmith.cli.options import (
    AnyModel,
    Chunks,
    ChunkSize,
    Force,
    named_model,
    placement_options,
    with_options,
)
from ggufsmith.cli.output import print_sizes, progress_bar


@with_options(placement_options)
def calibrate(
    model: AnyModel,
    text: Annotated[Path, Option(metavar="FILE", help="Varied text, such as prose and code.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The file to write.")],
    context: ChunkSize = None,
    chunks: Chunks = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Write an importance matrix, for --imatrix here or in llama-quantize."""
    from ggufsmith.calibrate.importance import calibrate
    from ggufsmith.runtime.backends import Placement

    source = named_model(model)
    with progress_bar() as progress:
        calibrate(source, text, output, context, chunks, force, Placement(**options), progress)
    print_sizes([output])
