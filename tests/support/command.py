"""Runs the command line in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from ggufsmith.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def attempt(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return Outcome(exit.value.code or 0, out.getvalue(), err.getvalue())


def succeed(*arguments):
    """Standard output of a command that must succeed."""
    outcome = attempt(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out


def refusal(*arguments):
    """The one line with which a command must refuse."""
    outcome = attempt(*arguments)
    assert outcome.status != 0
    (line,) = outcome.err.splitlines()
    assert line.startswith("error: ")
    return line
