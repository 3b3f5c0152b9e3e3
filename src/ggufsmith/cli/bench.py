"""`bench`."""

from typing import Annotated, Any

from typer import Option

from ggufsmith.cli.options import AnyModel, Json, with_options
from ggufsmith.cli.output import print_json, print_table
from ggufsmith.cli.running import load, loading_options

_GUESSES = ", with {accepted} of {guesses} guesses right"


@with_options(loading_options)
def bench(
    model: AnyModel,
    prompt: Annotated[
        int | None, Option("-p", "--prompt", metavar="N", help="Tokens to read; by default 512.")
    ] = None,
    decode: Annotated[
        int | None, Option("-n", "--decode", metavar="N", help="Tokens to write; by default 64.")
    ] = None,
    sequences: Annotated[int, Option(metavar="N", help="Sequences that decode together.")] = 1,
    depth: Annotated[int, Option(metavar="N", help="Tokens in the cache before decoding.")] = 0,
    rounds: Annotated[int, Option(metavar="N", help="The median of this many counts.")] = 3,
    draft: Annotated[
        str, Option(metavar="lookup|MODEL", help="Also decode with this guessing the next tokens.")
    ] = "none",
    json: Json = False,
    **options: Any,
) -> None:
    """Measure tokens a second on this machine."""
    from ggufsmith.evaluate.speed import measure_speed

    with load(model, options | {"draft": draft}, parallel=max(1, sequences)) as loaded:
        report = measure_speed(loaded, prompt, decode, sequences, depth, rounds)
    if json:
        print_json(report)
        return
    print_table(
        [
            (
                work,
                f"{figures['tokens']} tokens",
                f"{figures['tokens_per_second']:.1f} tokens/s",
                f"({min(figures['rounds']):.1f} to {max(figures['rounds']):.1f})"
                + (_GUESSES.format(**figures) if work == "draft" else ""),
            )
            for work, figures in report.items()
        ]
    )
