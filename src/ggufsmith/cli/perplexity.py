"""`perplexity`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ggufsmith.cli.options import (
    AnyModel,
    Chunks,
    ChunkSize,
    Json,
    named_model,
    placement_options,
    with_options,
)
from ggufsmith.cli.output import print_json, print_table, progress_bar
from ggufsmith.cli.running import Lora
from ggufsmith.errors import Error

if TYPE_CHECKING:
    from ggufsmith.evaluate.documents import DocumentScores


@with_options(placement_options)
def perplexity(
    model: AnyModel,
    text: Annotated[Path, Option(metavar="FILE", help="A text, or documents in a .jsonl file.")],
    base: Annotated[
        str | None, Option(metavar="MODEL", help="Also measure the divergence from this model.")
    ] = None,
    lora: Lora = None,
    context: ChunkSize = None,
    chunks: Chunks = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Measure perplexity on a text; with --base, also KL divergence and top-1 agreement."""
    from ggufsmith.evaluate.documents import document_perplexity, holds_documents
    from ggufsmith.evaluate.perplexity import perplexity
    from ggufsmith.runtime.backends import Placement

    placement = Placement(**options)
    source = named_model(model)
    if holds_documents(text):
        if base is not None:
            raise Error("--base takes a plain text, not separate documents", "give one", file=text)
        with progress_bar() as progress:
            scores = document_perplexity(source, text, context, chunks, placement, progress, lora)
        _print_documents(scores, json)
        return
    baseline = base and named_model(base)
    with progress_bar() as progress:
        score = perplexity(source, text, baseline, context, chunks, placement, progress, lora)
    if json:
        print_json(score.figures())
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


def _print_documents(scores: "DocumentScores", json: bool) -> None:
    if json:
        print_json(asdict(scores))
        return
    rows = [(d.name, f"{d.perplexity:.4f}", f"{d.tokens:,} tokens") for d in scores.documents]
    rows.append(("mean", f"{scores.perplexity:.4f}", f"{len(scores.documents):,} documents"))
    rows.append(("pooled", f"{scores.pooled_perplexity:.4f}", f"{scores.tokens:,} tokens"))
    print_table(rows)
