"""`calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ggufsmith.cli.options import (
    AnyModel,
    Backend,
    ChunkContext,
    Chunks,
    Device,
    Force,
    GpuLayers,
    Threads,
)
from ggufsmith.cli.output import print_table, progress_bar
from ggufsmith.quantities import human_bytes


def calibrate(
    model: AnyModel,
    text: Annotated[Path, Option(metavar="FILE", help="Varied text, such as prose and code.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The file to write.")],
    context: ChunkContext = None,
    chunks: Chunks = None,
    force: Force = False,
    backend: Backend = None,
    device: Device = None,
    gpu_layers: GpuLayers = None,
    threads: Threads = None,
) -> None:
    """Write an importance matrix, for --imatrix here or in llama-quantize."""
    from ggufsmith.calibrate.importance import calibrate
    from ggufsmith.runtime.backends import Placement

    with progress_bar() as progress:
        calibrate(
            model,
            text,
            output,
            context=context,
            chunks=chunks,
            force=force,
            placement=Placement(backend, threads, device, gpu_layers),
            progress=progress,
        )
    print_table([(output, human_bytes(output.stat().st_size))])
