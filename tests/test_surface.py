"""The public surface. It may grow; a line of fixtures/surface.txt must never go."""

import dataclasses
import importlib
import inspect
import tomllib
import typing
from functools import cached_property

import typer

import ggufsmith
from ggufsmith.cli import app
from ggufsmith.jobs.spec import Job, _JobFile
from support.command import succeed
from support.tiny import FIXTURES

MODULES = ("ggufsmith", "ggufsmith.convert", "ggufsmith.evaluate.verify", "ggufsmith.jobs")


def parameters(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind == parameter.VAR_KEYWORD:
            (options,) = typing.get_args(parameter.annotation)
            yield from (f"{name}({key}=)" for key in options.__annotations__)
        elif parameter.kind == parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}=)"
        elif parameter.name != "self":
            yield f"{name}({place}: {parameter.name})"


def members(name, cls):
    yield name
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    for key, member in vars(cls).items():
        if not key.startswith("_") and inspect.isfunction(member):
            yield from parameters(f"{name}.{key}", member)
        elif not key.startswith("_") and isinstance(member, property | cached_property):
            yield f"{name}.{key}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item = getattr(module, name)
            yield from (members if inspect.isclass(item) else parameters)(
                f"{module.__name__}.{name}", item
            )
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"$ {name} {flag}" for option in command.params for flag in option.opts)
    yield from (f"jobs.toml: {key}" for key in Job.model_fields | _JobFile.model_fields)


def test_the_surface_is_the_recorded_one():
    recorded, now = set((FIXTURES / "surface.txt").read_text().splitlines()), set(surface())
    assert not recorded - now, "users rely on these"
    assert not now - recorded, "record these, if they are meant to stay for good"


def test_the_docs_list_every_public_name():
    page = (FIXTURES.parent / "docs" / "python.md").read_text().partition("## The public")[2]
    for module in map(importlib.import_module, MODULES):
        (row,) = (line for line in page.splitlines() if line.startswith(f"| `{module.__name__}` "))
        assert all(f"`{name}`" in row for name in module.__all__)


def test_the_version_is_the_projects():
    version = tomllib.loads((FIXTURES.parent / "pyproject.toml").read_text())["project"]["version"]
    assert ggufsmith.__version__ == version
    assert succeed("--version") == f"ggufsmith {version}\n"
