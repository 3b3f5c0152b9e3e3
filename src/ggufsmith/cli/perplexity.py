"""`perplexity`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from ggufsmith.cli.options import (
    AnyModel,
    Backend,
    ChunkContext,
    Chunks,
    Device,
    GpuLayers,
    Json,
    Threads,
)
from ggufsmith.cli.output import print_json, print_table, progress_bar


def perplexity(
    model: AnyModel,
    text: Annotated[Path, Option(metavar="FILE", help="The text to score.")],
    base: Annotated[
        str | None, Option(metavar="MODEL", help="Also measure the divergence from this model.")
    ] = None,
    context: ChunkContext = None,
    chunks: Chunks = None,
    backend: Backend = None,
    device: Device = None,
    gpu_layers: GpuLayers = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Measure perplexity on a text; with --base, also KL divergence and top-1 agreement."""
    from ggufsmith.evaluate.perplexity import perplexity
    from ggufsmith.runtime.backends import Placement

    with progress_bar() as progress:
        score = perplexity(
            model,
            text,
            base=base,
            context=context,
            chunks=chunks,
            placement=Placement(backend, threads, device, gpu_layers),
            progress=progress,
        )
    if json:
        report = asdict(score)
        divergence = report.pop("divergence") or {}
        print_json(report | divergence)
        return
    rows = [("perplexity", f"{score.perplexity:.4f} +/- {score.perplexity_error:.4f}")]
    if d := score.divergence:
        rows += [
            ("base perplexity", f"{d.base_perplexity:.4f} +/- {d.base_perplexity_error:.4f}"),
            ("mean KL", f"{d.kl:.6f} +/- {d.kl_error:.6f}"),
            ("99th percentile KL", f"{d.kl_99th_percentile:.6f}"),
            ("top-1 agreement", f"{d.top1_agreement:.2%} +/- {d.top1_agreement_error:.2%}"),
        ]
    rows.append(("scored", f"{score.tokens:,} tokens of {score.chunks:,} x {score.context:,}"))
    print_table(rows)
