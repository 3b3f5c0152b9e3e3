"""`verify`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ggufsmith.cli.options import Device, Json, Model, Revision, Threads, named_model
from ggufsmith.cli.output import print_json, print_table, progress_bar

if TYPE_CHECKING:
    from ggufsmith.evaluate.verify import Report


def verify(
    model: Model,
    against: Annotated[
        str, Option(metavar="SOURCE", help="The checkpoint: a folder or a Hugging Face repo id.")
    ],
    revision: Revision = None,
    lora: Annotated[
        str | None, Option(metavar="ADAPTER", help="The adapter that was merged into the file.")
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="A text to compare on, for the built-in one.")
    ] = None,
    context: Annotated[
        int | None, Option(metavar="N", help="How many tokens to run; by default, 256.")
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="numpy (the default here), cpu or ggml.")
    ] = None,
    device: Device = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Prove that a file is this checkpoint, and no close relative; exit 1 if they differ."""
    from ggufsmith.evaluate.verify import verify
    from ggufsmith.files import read_text

    file = named_model(model)
    with progress_bar() as progress:
        report = verify(
            file,
            against,
            revision=revision,
            lora=lora,
            text=read_text(text) if text else None,
            context=context,
            backend=backend,
            threads=threads,
            device=device,
            progress=progress,
        )
    if json:
        checks = [asdict(check) for check in report.checks]
        for check in checks:
            if not math.isfinite(check["error"] or 0):  # JSON has no NaN; the detail says it
                check["error"] = None
        fields = {"passed": report.passed} | asdict(report)
        print_json(fields | {"checks": checks})
    else:
        _print_report(report, model, against)
    if not report.passed:
        raise Exit(1)


def _print_report(report: "Report", model: object, against: str) -> None:
    marks = ["warning" if c.warning else "ok" if c.passed else "FAILED" for c in report.checks]
    print_table([(mark, c.name, c.detail) for mark, c in zip(marks, report.checks, strict=True)])
    failed = [check.name for check in report.failures]
    verdict = f"differs from {against}" if failed else f"matches {against}"
    if layers := [name for name in failed if name.startswith(("embedding", "blk."))]:
        verdict += f"; the first layer that departs is {layers[0]}"
    lines = [f"Reference: {report.reference}"]
    if report.conclusion:
        label = "Diagnosis" if failed else "Proved" if report.proved else "Not proved"
        lines.append(f"{label}: {report.conclusion}")
    print_table([(line,) for line in (*lines, f"{model} {verdict}")])
