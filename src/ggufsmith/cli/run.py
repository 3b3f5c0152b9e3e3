"""`run`."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from ggufsmith.cli.options import AnyModel, with_options
from ggufsmith.cli.running import (
    draft_options,
    load,
    loading_options,
    print_piece,
    sampling_options,
)
from ggufsmith.errors import warn
from ggufsmith.files import decode_text


@with_options(sampling_options, draft_options, loading_options)
def run(
    model: AnyModel,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text, or - for standard input.")],
    max_tokens: Annotated[
        int | None,
        Option("-n", "--max-tokens", metavar="N", help="Most tokens to write; by default 256."),
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Write on past the model's end token.")
    ] = False,
    no_bos: Annotated[
        bool, Option("--no-bos", help="Put no start token in front of the prompt.")
    ] = False,
    **options: Any,
) -> None:
    """Stream the completion of a prompt."""
    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "standard input")
    if max_tokens is not None:
        options["max_tokens"] = max_tokens
    with load(model, options) as loaded:
        given = loaded.tokenizer.encode(prompt, add_special=False) if no_bos else prompt
        stream = loaded.stream(given, ignore_eos=ignore_eos, **options)
        try:
            for piece in stream:
                print_piece(piece)
        finally:
            print(flush=True)
    result = stream.result
    if result.finish_reason == "length" and result.completion_tokens != max_tokens:
        if result.prompt_tokens + result.completion_tokens == loaded.context:
            warn(f"stopped because the context of {loaded.context:,} tokens is full")
        else:
            warn(f"stopped after {result.completion_tokens} tokens; -n sets another limit")
