"""The command line: arguments and printing only.

A command imports what it needs in its body, so that `--help` loads neither numpy nor a model.
"""

import io
import logging
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from ggufsmith.cli.output import NoticeHandler, print_notice
from ggufsmith.errors import Error, log

_RAISING = ("strict", "surrogateescape")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
# In the order of --help. Each is a function in the module of its name, but for `quantize`.
for name in (
    "convert", "quantize", "batch", "verify", "inspect", "upgrade", "perplexity", "calibrate",
    "run", "chat", "embed", "serve", "bench", "devices",
):  # fmt: skip
    module = import_module(f"{__name__}.{'convert' if name == 'quantize' else name}")
    app.command()(getattr(module, name))


def _print_version(asked: bool) -> None:
    if asked:
        from ggufsmith import __version__

        print("ggufsmith", __version__)
        raise typer.Exit


@app.callback()
def ggufsmith(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Convert Hugging Face checkpoints to GGUF, quantize them and run them."""


def _fail(error: Error) -> None:
    print_notice(f"error: {error}")
    sys.exit(1)


def _fill_closed_streams() -> None:
    """Left closed, a stream's descriptor would go to the next file opened, and its text with it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, errors="backslashreplace"))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)


def main(arguments: list[str] | None = None) -> None:
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in _RAISING:
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's text need not fit the locale
    handler = NoticeHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        try:
            app(arguments, prog_name="ggufsmith")
        finally:
            sys.stdout.flush()
    except Error as error:
        _fail(error)
    except MemoryError:
        _fail(Error("out of memory", "use a smaller type or a shorter context"))
    except OSError as error:  # a file's own errors have become an `Error` where they arose
        with suppress(OSError):  # keep the interpreter's last flush quiet too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # whose reader has merely seen enough
            sys.exit(1)
        cause = str(error.strerror or error)
        if error.filename:
            _fail(Error(cause, "check the path and its permissions", file=error.filename))
        if isinstance(error, FileNotFoundError):  # `getcwd` names no file
            _fail(Error("the current folder has been deleted", "change to another"))
        _fail(Error(cause, "check the disk", file="standard output"))
    finally:
        log.removeHandler(handler)
