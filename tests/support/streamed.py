"""Streaming from the mock Hub, beside downloading from it."""

import threading

from ggufsmith.convert import convert

REPO, WEIGHTS = "owner/name", "model.safetensors"
CHUNK = 1 << 14


def contents(folder, source=REPO, **options):
    """Of several threads, one may fall behind so small a window, and fetch its part again."""
    options = {"type": "Q8_0,F16", "threads": 1} | options
    return {path.name: path.read_bytes() for path in convert(source, f"{folder}/", **options)}


def assert_as_downloaded(hub, tmp_path, source=REPO, **options):
    """Returns the bytes of weights that streaming fetched, over those that there are."""
    streamed = contents(tmp_path / "streamed", source, stream=True, **options)
    weights = [name for name in hub.repos[REPO] if name.endswith((".safetensors", ".bin"))]
    weights = [name for name in weights if "adapter" not in name]
    assert not set(weights) & {*hub.downloads, *(path.name for path in tmp_path.glob("cache/**/*"))}
    served = sum(hub.served[name] for name in weights)
    assert streamed == contents(tmp_path / "downloaded", source, **options)
    return served / sum(len(hub.repos[REPO][name]) for name in weights)


def faults(*kinds, at=None):
    """Each in turn, for the requests that start at byte `at`, or for any; and then none."""
    left, lock = list(kinds), threading.Lock()

    def fault(name, start):
        with lock:
            return left.pop(0) if left and at in (None, start) else None

    fault.left = left
    return fault
