"""`embed`."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from ggufsmith.cli.options import AnyModel, with_options
from ggufsmith.cli.running import load, loading_options
from ggufsmith.files import decode_text

_AT_ONCE = 1024  # texts, whose vectors are held until they are printed


@with_options(loading_options)
def embed(
    model: AnyModel,
    texts: Annotated[
        list[str],
        Argument(metavar="TEXT...", help="The texts, or - for each line of standard input."),
    ],
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="The model's prompt to put before each text.")
    ] = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="A prompt of your own, in its place.")
    ] = None,
    dimensions: Annotated[
        int | None, Option(metavar="N", help="Keep the first N numbers, and normalise again.")
    ] = None,
    **options: Any,
) -> None:
    """Print an embedding model's vector for each text, as a JSON list on a line of its own."""
    with load(model, options) as loaded:
        asked: dict[str, Any] = {
            "prompt_name": prompt_name,
            "prompt": prompt,
            "dimensions": dimensions,
        }
        loaded.embed([], **asked)  # a wrong model or option shows before any input is read
        if texts == ["-"]:
            given = decode_text(sys.stdin.buffer.read(), "standard input")
            texts = given.removesuffix("\n").split("\n") if given else []
        for first in range(0, len(texts), _AT_ONCE):
            for vector in loaded.embed(texts[first : first + _AT_ONCE], **asked):
                print(f"[{', '.join(map(str, vector))}]")
