"""Looking at a GGUF file on the Hub fetches its header, and keeps nothing."""

import numpy as np
import pytest

from ggufsmith.checkpoint.gguf_files import find_gguf, remote_header
from ggufsmith.container import read_gguf
from ggufsmith.convert import quantize
from ggufsmith.errors import Error
from support.streamed import REPO, faults
from support.tiny import tiny

FILES = "owner/m-GGUF"


@pytest.fixture
def published(hub, tmp_path):
    shards = quantize(tiny().gguf(), tmp_path / "m-F16.gguf", type="F16", split_max_size="200kB")
    hub.repos[FILES] = {f"F16/{path.name}": path.read_bytes() for path in shards}
    hub.repos[FILES]["m-F32.gguf"] = tiny().gguf().read_bytes()
    return {"F32": [tiny().gguf()], "F16": shards}


@pytest.mark.parametrize("type", ["F32", "F16"])
def test_only_headers_are_fetched(hub, tmp_path, published, type):
    hub.fault = faults(429, 503)
    remote, local = remote_header(f"{FILES}:{type}"), read_gguf(published[type][0])
    assert len(hub.served) == len(published[type])
    assert max(hub.served.values()) <= (1 << 16) + 200
    assert not hub.downloads
    assert not (tmp_path / "cache").exists()
    np.testing.assert_equal(remote.metadata, local.metadata)
    assert list(map(repr, remote.tensors.values())) == list(map(repr, local.tensors.values()))
    name = list(local.tensors)[-1]
    np.testing.assert_array_equal(remote.tensors[name].stored(), local.tensors[name].stored())


def test_a_file_that_is_here_is_read_here(hub, published):
    path = find_gguf(f"{FILES}/m-F32.gguf")
    hub.served.clear()
    assert remote_header(f"{FILES}:F32") is remote_header(path) is None
    assert not hub.served


def test_what_is_no_gguf_model(hub, published):
    assert remote_header(REPO) is remote_header(f"{REPO}:Q8_0") is None
    files = hub.repos[FILES]
    del files[min(files)]
    files["m-F32.gguf"] = files["m-F32.gguf"][:-999]
    for name, cause in {
        f"{FILES}:Q8_0": "has no Q8_0",
        f"{FILES}:F16": "lacks the shard",
        f"{FILES}:F32": f"{FILES}/m-F32.gguf: the file is cut short",
        "owner/other/m.gguf": "no such file",
    }.items():
        with pytest.raises(Error, match=cause):
            remote_header(name)
    assert not hub.downloads
