import pytest

from ggufsmith.checkpoint.remote import window
from support.mock_hub import mock_hub
from support.streamed import CHUNK, REPO
from support.tiny import tiny


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With chunks so small that a tiny model is several windows long."""
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "own-cache"))
    monkeypatch.setattr(window, "CHUNK_BYTES", CHUNK)
    monkeypatch.setattr(window, "PAGE_BYTES", 256)
    monkeypatch.setattr("ggufsmith.convert.stream.BLOCK_WEIGHTS", 1024)
    monkeypatch.setattr("ggufsmith.convert.stream._RUN_BLOCKS", 2)
    with mock_hub(tmp_path / "cache") as hub:
        hub.add(REPO, tiny().folder)
        yield hub
