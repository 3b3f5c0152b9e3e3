"""`upgrade`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ggufsmith.cli.options import Force, SplitMaxSize, named_model
from ggufsmith.cli.output import print_sizes, progress_bar
from ggufsmith.errors import Error


def upgrade(
    old: Annotated[str, Argument(metavar="OLD", help="A ggml, ggmf, ggjt or GGUF file.")],
    output: Annotated[str, Option("-o", "--output", metavar="NEW", help="A file, or a folder.")],
    context: Annotated[int | None, Option(metavar="N", help="The trained context length.")] = None,
    epsilon: Annotated[float | None, Option(metavar="X", help="The norms' epsilon.")] = None,
    rope_base: Annotated[float | None, Option(metavar="X", help="The rotary base.")] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="SOURCE", help="Take the tokenizer from this folder or repo.")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja file, or a tokenizer_config.json.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a key. May be repeated.")
    ] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="KEY", help="Remove a key. May be repeated.")
    ] = None,
    layout: Annotated[
        str, Option(metavar="stock|native", help="For an old GPT-J file; stock runs in llama.cpp.")
    ] = "stock",
    split_max_size: SplitMaxSize = None,
    force: Force = False,
) -> None:
    """Make an old or outdated file current, or change its keys. The weights stay as they are."""
    from ggufsmith.convert import upgrade

    keys: dict[str, str | None] = dict.fromkeys(remove or [])
    for setting in settings or []:
        key, found, value = setting.partition("=")
        if not found:
            raise Error(f"--set {key}: expected KEY=VALUE, such as general.name=Mine")
        keys[key] = value
    file = named_model(old)
    with progress_bar() as progress:
        paths = upgrade(
            file,
            output,
            context=context,
            epsilon=epsilon,
            rope_base=rope_base,
            tokenizer=tokenizer,
            chat_template=chat_template,
            keys=keys,
            layout=layout,
            split_max_size=split_max_size,
            force=force,
            progress=progress,
        )
    print_sizes(paths)
