"""Converts a SOURCE once, losing nothing, for whatever wants to run it."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Weights
from ggufsmith.convert.options import Progress
from ggufsmith.errors import Error, warn
from ggufsmith.files import StrPath, explained
from ggufsmith.machine import cache_folder

# Raise this when a change to the converter should replace the files that it has already made.
VERSION = 1


def runnable_weights(model: StrPath) -> Weights:
    """Messages then name `model` as the user did, not a file in the cache."""
    return replace(read_gguf(runnable_file(model)), source=str(model))


def runnable_file(model: StrPath, progress: Progress | None = None) -> Path:
    """`model` itself if it names a file, or else its conversion in the cache."""
    path = Path(model)
    if not path.is_dir() and (path.exists() or path.suffix.lower() == ".gguf"):
        return path
    identity = path.resolve() if path.is_dir() else path
    home = cache_folder() / "converted" / f"{identity.name[:80]}-{_digest(str(identity))}"
    state = _state(path)
    target = _file_for(home, state)
    if target.exists():
        return target
    earlier = sorted(home.glob(f"v{VERSION}-*.gguf"))
    if earlier and state is None:  # the download was deleted to make room
        return earlier[0]

    from ggufsmith.checkpoint.hub import locate
    from ggufsmith.convert.api import convert

    try:
        locate(model)
    except Error as error:
        if not earlier:
            raise
        warn(f"running an earlier conversion: {error}")
        return earlier[0]
    target = _file_for(home, _state(path))
    convert(model, target, layout="native", force=True, progress=progress)
    for stale in set(home.glob("*.gguf")) - {target}:
        stale.unlink(missing_ok=True)
    return target


def _state(source: Path) -> object:
    """What changes when the source does. It takes no network: a repo's is its last download's."""
    if source.is_dir():
        with explained(source, "read"):
            files = [(file, file.stat()) for file in sorted(source.iterdir()) if file.is_file()]
        return [(f.name, s.st_size, s.st_mtime_ns) for f, s in files if f.suffix != ".gguf"]
    from huggingface_hub.constants import HF_HUB_CACHE

    reference = Path(HF_HUB_CACHE, "--".join(["models", *source.parts]), "refs", "main")
    return reference.read_text() if os.access(reference, os.R_OK) else None


def _file_for(home: Path, state: object) -> Path:
    return home / f"v{VERSION}-{_digest(state)}.gguf"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
