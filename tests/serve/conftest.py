import threading

import pytest

import ggufsmith
from ggufsmith.runtime.backends.cpu import CpuBackend
from support.serving import serving
from support.tiny import tiny


@pytest.fixture(scope="module")
def client():
    with serving() as client:
        yield client


@pytest.fixture
def base_model_client():
    with serving(tiny("gptj").gguf()) as client:
        yield client


@pytest.fixture(scope="module")
def model():
    """The same file, to say what the server should answer."""
    with ggufsmith.load(tiny().gguf(), threads=1) as loaded:
        yield loaded


class Gate:
    """Lets a test say how many steps the server may take."""

    def __init__(self):
        self.batches = []
        self.permits = threading.Semaphore(0)

    def open(self):
        self.permits.release(10_000)


@pytest.fixture
def gate(monkeypatch, no_guesses):
    gate, step = Gate(), CpuBackend.step

    def gated(backend, batch):
        gate.batches.append(batch)
        gate.permits.acquire()
        return step(backend, batch)

    monkeypatch.setattr(CpuBackend, "step", gated)
    yield gate
    gate.open()
