"""The shape of the source, which docs/development.md describes."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

from ggufsmith.arch.base import Architecture
from ggufsmith.arch.registry import architectures

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src" / "ggufsmith"
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): list(
        ast.walk(ast.parse(path.read_text()))
    )
    for path in SOURCE.rglob("*.py")
}


def imported_by(module):
    """Even inside a function, or only for types."""
    for node in MODULES[module]:
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            whole = f"{node.module}.{alias.name}"
            yield whole if whole in MODULES else node.module


def test_no_imports_go_round_in_a_circle():
    TopologicalSorter({module: set(imported_by(module)) for module in MODULES}).prepare()


def test_no_two_classes_share_a_name():
    classes = (n for nodes in MODULES.values() for n in nodes if isinstance(n, ast.ClassDef))
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert not [name for name, count in counts.items() if count > 1]


def test_a_family_stands_alone():
    families = {cls.__module__ for cls in architectures()}
    for cls in architectures():
        assert all(x is Architecture or x.__module__ == cls.__module__ for x in cls.__bases__)
        assert families.isdisjoint(imported_by(cls.__module__))


def test_the_tests_mirror_the_source():
    for path in TESTS.rglob("test_*.py"):
        assert (SOURCE / path.parent.relative_to(TESTS)).is_dir(), path
