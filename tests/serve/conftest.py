import threading
from contextlib import contextmanager

import openai
import pytest

import ggufsmith
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.serve.app import ServerConfig
from ggufsmith.serve.server import Server, base_url, listen
from support.tiny import tiny


@contextmanager
def serving(name="llama"):
    """A client of a server on loopback, with room for four sequences and two that wait."""
    config = ServerConfig(name="tiny", api_key="secret", max_queue=2, max_body=10_000)
    model = ggufsmith.load(tiny(name).gguf(), threads=1, parallel=4)
    with model, listen("127.0.0.1", 0, config.api_key) as listener:
        server = Server(model, config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(
                base_url=base_url(listener), api_key="secret", max_retries=0
            ) as client:
                client.models.list()
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client():
    with serving() as client:
        yield client


@pytest.fixture
def base_model_client():
    with serving("gptj") as client:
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
def gate(monkeypatch):
    gate, step = Gate(), CpuBackend.step

    def gated(backend, batch):
        gate.batches.append(batch)
        gate.permits.acquire()
        return step(backend, batch)

    monkeypatch.setattr(CpuBackend, "step", gated)
    yield gate
    gate.open()
