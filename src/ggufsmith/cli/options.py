"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ggufsmith.cli.output import progress_bar

if TYPE_CHECKING:
    from ggufsmith.files import StrPath

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file or any shard of one, or a name such as OWNER/REPO:Q4_K_M.",
        show_default=False,
    ),
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Force = Annotated[bool, Option("--force", help="Overwrite existing files.")]
SplitMaxSize = Annotated[
    str | None, Option(metavar="SIZE", help="Write shards of at most this size, such as 50GB.")
]
Threads = Annotated[int | None, Option(metavar="N", help="By default, one for each usable core.")]

Backend = Annotated[str | None, Option(metavar="NAME", help="cpu (the default), numpy or ggml.")]
Device = Annotated[str | None, Option(metavar="NAME", help="A device that `devices` lists.")]
Revision = Annotated[str | None, Option(help="A repo's branch, tag or commit.")]

AnyModel = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A GGUF file, a folder or a repo id; OWNER/REPO:Q4_K_M picks a type."
    ),
]
ChunkSize = Annotated[int | None, Option(metavar="N", help="Tokens in a chunk; by default 512.")]
Chunks = Annotated[int | None, Option(metavar="N", help="Read only the first N chunks.")]
Command = Callable[..., None]


def named_model(model: str) -> "StrPath":
    """For a command that does not run it: where a type is named, the file of that type."""
    if ":" not in model:  # and the converter is not even imported
        return model
    from ggufsmith.convert.cached import with_type_made

    with progress_bar() as progress:
        return with_type_made(model, progress)


def placement_options(
    backend: Backend = None,
    device: Device = None,
    gpu_layers: Annotated[
        int | None, Option(metavar="N", help="Layers on the GPU; by default, as many as fit.")
    ] = None,
    cpu_experts: Annotated[
        bool, Option("--cpu-experts", help="Keep a mixture's experts off the GPU.")
    ] = False,
    cache_type: Annotated[
        str | None,
        Option(metavar="TYPE", help="The KV cache's: f16 (the default), or q8_0 at half the size."),
    ] = None,
    threads: Threads = None,
) -> None:
    """The fields of a `Placement`."""


def with_options(*groups: Command) -> Callable[[Command], Command]:
    """Show typer the parameters of `groups` in the place of a command's `**options`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        shared = [p for group in groups for p in inspect.signature(group).parameters.values()]
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        command.__annotations__ |= {p.name: p.annotation for p in shared}
        return command

    return decorate
