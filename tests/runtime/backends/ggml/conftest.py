"""A test runs in another process if it takes one of the arguments in TARGETS.

Its other arguments are made here, where transformers is, and must pickle.
"""

import inspect

import pytest

from support import ggml_targets
from support.ggml_targets import CHOSEN, FILLABLE_GPU, SOFTWARE_GPU, VERSIONS
from support.tiny import tiny

TARGETS = {
    "target": [CHOSEN] if CHOSEN else VERSIONS,
    "one_target": [CHOSEN or VERSIONS[-1]],  # for what no version could change
    "gpu": [each for each in [CHOSEN or SOFTWARE_GPU] if each.device != "cpu"],
    "real_gpu": [CHOSEN] if CHOSEN else [],  # too slow in software
    "software_gpu": [] if CHOSEN else [SOFTWARE_GPU],
    "fillable_gpu": [] if CHOSEN else [FILLABLE_GPU],
    "without_gpu": [] if CHOSEN else [VERSIONS[0]],
}


def pytest_generate_tests(metafunc):
    for argument in TARGETS.keys() & metafunc.fixturenames:
        way = "the suite's own devices" if CHOSEN else "a real GPU: run scripts/check-gpu"
        none = pytest.param(None, id="none", marks=pytest.mark.skip(f"needs {way}"))
        metafunc.parametrize(argument, TARGETS[argument] or [none], ids=lambda target: target.name)


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    for argument in TARGETS.keys() & names:
        arguments = {name: pyfuncitem.funcargs[name] for name in names}
        ggml_targets.call(arguments[argument], pyfuncitem.function, arguments)
        return True
    return None


@pytest.fixture(autouse=True, scope="session")
def _workers():
    yield
    ggml_targets.stop_workers()


@pytest.fixture
def name():
    return "llama"


@pytest.fixture
def path(name):
    """The tiny model `name` in F32."""
    return tiny(name).gguf()


@pytest.fixture
def truth(name):
    """transformers' logits for `tiny.IDS`."""
    return tiny(name).logits()
