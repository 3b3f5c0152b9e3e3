import pytest

from support.tiny import tiny


@pytest.fixture
def llama(tmp_path):
    return tiny("llama").copy(tmp_path / "llama")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("ggufsmith.jobs.runner.RETRY_SECONDS", (0, 0))
