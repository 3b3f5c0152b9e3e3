import re
import signal

import pytest
from hypothesis import settings

import ggufsmith
from support import peers
from support.tiny import tiny

# A shell's background jobs ignore Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Where ggufsmith itself asks for a later transformers, the test has no reference."""
    try:
        return (yield)
    except (ggufsmith.Error, AssertionError) as error:  # the second quotes a command's error
        if lack := re.search("cannot verify with transformers [^:;]*", str(error)):
            peers.missing(lack[0])
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Keep converted models out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGUFSMITH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def model():
    with ggufsmith.load(tiny().gguf(), threads=1) as loaded:
        yield loaded


@pytest.fixture
def no_guesses(monkeypatch):
    """For tests that count steps, since the number of guesses follows the machine's timings."""
    from ggufsmith.runtime.speculation.speculator import Speculator

    monkeypatch.setattr(Speculator, "propose", lambda *_: {})


@pytest.fixture
def steps(monkeypatch, no_guesses):
    """Every batch that the cpu back end runs from here on."""
    from ggufsmith.runtime.backends.cpu import CpuBackend

    batches, step = [], CpuBackend.step
    monkeypatch.setattr(CpuBackend, "step", lambda self, b: batches.append(b) or step(self, b))
    return batches
