"""`inspect`."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ggufsmith.cli.options import Json, Model, named_model
from ggufsmith.cli.output import print_json, print_table
from ggufsmith.cli.summary import shortened, summary
from ggufsmith.errors import Error, printable
from ggufsmith.quantities import checked, human_bytes


def inspect(
    model: Model,
    keys: Annotated[bool, Option("--keys", help="Also list every metadata key.")] = False,
    tensors: Annotated[bool, Option("--tensors", help="Also list every tensor.")] = False,
    context: Annotated[
        int | None, Option(metavar="N", help="Give the memory for this many tokens.")
    ] = None,
    cache_type: Annotated[
        str | None, Option(metavar="TYPE", help="Give the memory with an f16 or a q8_0 KV cache.")
    ] = None,
    json: Json = False,
    modelfile: Annotated[
        bool, Option("--modelfile", help="Print a Modelfile for Ollama instead.")
    ] = False,
) -> None:
    """Say what a file is, how much memory it needs, and what is wrong with it."""
    from ggufsmith.checkpoint.gguf_files import remote_header, require_gguf
    from ggufsmith.container import read_gguf
    from ggufsmith.evaluate.inspection import inspection
    from ggufsmith.runtime.backends import cache_type_named

    type = cache_type_named(cache_type)
    if context is not None:
        checked("--context", context, int, 1, 1 << 31)
    if modelfile:
        _print_modelfile(require_gguf(named_model(model)))
        return
    weights = remote_header(model) or read_gguf(require_gguf(named_model(model)))
    report = inspection(weights, context, type)
    if json:
        print_json(report)
        return
    if keys:
        print_table([(key, _value(value)) for key, value in report["metadata"].items()])
        print()
    if tensors:
        entries = report["tensors"]
        print_table([(t["name"], t["shape"], t["type"], human_bytes(t["bytes"])) for t in entries])
        print()
    _print_wrapped(list(summary(report)))
    if not (keys or tensors):
        counts = len(report["metadata"]), len(report["tensors"])
        print("\n--keys lists its {:,} keys, and --tensors its {:,} tensors.".format(*counts))


def _print_wrapped(rows: list[tuple[str, str]]) -> None:
    """Only on a terminal, so that a program finds each row on one line."""
    room = shutil.get_terminal_size().columns - 2 - max(len(label) for label, _ in rows)
    if sys.stdout.isatty() and room >= 30:
        lines = ((label, textwrap.wrap(printable(text), room)) for label, text in rows)
        rows = [("" if i else label, x) for label, own in lines for i, x in enumerate(own)]
    print_table(rows)


def _print_modelfile(model: Path) -> None:
    from ggufsmith.arch.adapted import refuse_adapter
    from ggufsmith.container import read_gguf, set_paths
    from ggufsmith.evaluate.describe import describe
    from ggufsmith.text.modelfile import modelfile

    refuse_adapter(weights := read_gguf(model))
    if len(set_paths(model)) > 1:
        raise Error("Ollama takes no shards", "join them with `ggufsmith upgrade`", file=model)
    if (in_llama_cpp := describe(weights)["runtimes"]["llama.cpp"])["runs"] is False:
        raise Error(
            f"Ollama needs a file that llama.cpp runs, but {in_llama_cpp['note']}", file=model
        )
    print(modelfile(str(model), weights), end="")


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['length']:,} items: {_value(value['first'])} ..."
    return shortened(str(value))
