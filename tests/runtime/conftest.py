import pytest

import ggufsmith
from support.tiny import tiny


@pytest.fixture
def model():
    with ggufsmith.load(tiny().gguf(), threads=1) as loaded:
        yield loaded


@pytest.fixture
def steps(monkeypatch):
    """Every batch that the cpu back end runs from here on."""
    from ggufsmith.runtime.backends.cpu import CpuBackend

    batches, step = [], CpuBackend.step
    monkeypatch.setattr(CpuBackend, "step", lambda self, b: batches.append(b) or step(self, b))
    return batches
