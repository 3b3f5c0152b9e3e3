"""What the commands that run a model share: their options, loading, and printing its text."""

import re
import sys
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Option

from ggufsmith.cli.options import placement_options, with_options
from ggufsmith.cli.output import progress_bar
from ggufsmith.errors import printable
from ggufsmith.files import read_json, read_text

if TYPE_CHECKING:
    from ggufsmith.runtime.model import Model

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
Lora = Annotated[
    str | None,
    Option(metavar="ADAPTER", help="Run with this adapter: PEFT's, or an adapter GGUF."),
]


@with_options(placement_options)
def loading_options(
    lora: Lora = None,
    context: Annotated[
        int | None, Option(metavar="N", help="Most tokens in a sequence; by default, as trained.")
    ] = None,
    cache_bytes: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The KV cache's budget: half the free memory, or more if --context needs it.",
        ),
    ] = None,
    **placement: Any,
) -> None:
    """Under the names that `ggufsmith.load` takes."""


def draft_options(
    draft: Annotated[
        str | None,
        Option(
            metavar="lookup|MODEL|none",
            help="What guesses the next tokens, for speed; on the cpu back end by default lookup.",
        ),
    ] = None,
) -> None:
    """For the commands that write text."""


def sampling_options(
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 is greedy. By default, the checkpoint's own.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Keep the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Keep the likeliest tokens that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Keep tokens at least P times as likely as the top.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="X", help="Above 1, discourages tokens already seen.")
    ] = None,
    presence_penalty: Annotated[
        float | None, Option(metavar="X", help="Lowers the logit of each token already written.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(metavar="X", help="The same, for each time that it was written.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Stop before this text. May be repeated.")
    ] = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Write JSON that fits this schema.")
    ] = None,
    regex: Annotated[
        str | None, Option(metavar="PATTERN", help="Write a text that matches this.")
    ] = None,
    choice: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Write one of these. May be repeated.")
    ] = None,
    grammar: Annotated[
        Path | None, Option(metavar="FILE", help="Write a text of this GBNF or Lark grammar.")
    ] = None,
) -> None:
    """Under the names that `Model.generate` takes, once `load` has read the files."""


def load(model: str, options: dict[str, Any], **more: Any) -> "Model":
    """Takes the loading options out of `options`, and reads the files that it names."""
    from ggufsmith.convert.cached import runnable_weights
    from ggufsmith.runtime.backends import Placement
    from ggufsmith.runtime.model import Model
    from ggufsmith.runtime.speculation.drafts import draft_named

    for name, read in (("json_schema", read_json), ("grammar", read_text)):
        if options.get(name):
            options[name] = read(options[name])
    with progress_bar() as progress:
        weights = runnable_weights(model, progress, options.pop("lora"))
    with progress_bar() as progress:
        draft = draft_named(options.pop("draft", None), lambda x: runnable_weights(x, progress))
    where = {name: options.pop(name) for name in signature(placement_options).parameters}
    limits = {name: options.pop(name) for name in ("context", "cache_bytes")}
    return Model(weights, Placement(**where), draft=draft, **limits, **more)


def print_piece(text: str, to: TextIO | None = None) -> None:
    """A model's text, with control characters spelled out so that it cannot drive a terminal."""
    text = _CONTROL_CHARACTERS.sub(lambda match: printable(match[0]), text)
    encoding = (to or sys.stdout).encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True, file=to)
