import pytest

from ggufsmith.runtime.backends.cpu import instruction_sets


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_ISA", request.param)
