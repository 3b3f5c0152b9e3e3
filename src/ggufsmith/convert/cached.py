"""Converts a SOURCE once, losing nothing, for whatever wants to run it."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from ggufsmith.checkpoint.adapter.settings import CONFIG_FILE as ADAPTER_CONFIG
from ggufsmith.checkpoint.folder import open_settings
from ggufsmith.checkpoint.hub import locate, origin, repo_id
from ggufsmith.checkpoint.sources import names_gguf
from ggufsmith.container import Weights, read_gguf
from ggufsmith.convert.api import convert
from ggufsmith.convert.staleness import CONVERTER_VERSION, listing
from ggufsmith.errors import Error, warn
from ggufsmith.files import StrPath, real_path, refusing_os_errors
from ggufsmith.machine import cache_folder
from ggufsmith.progress import Progress


def runnable_weights(model: StrPath, progress: Progress | None = None) -> Weights:
    """Messages then name `model` as the user did, not a file in the cache."""
    return replace(read_gguf(runnable_file(model, progress)), source=str(model))


def runnable_file(model: StrPath, progress: Progress | None = None) -> Path:
    """`model` itself if it names a file, or else its conversion in the cache."""
    if names_gguf(model):
        return Path(model)
    repo = repo_id(model)
    identity = Path(repo) if repo else real_path(locate(model))
    home = cache_folder() / "converted" / f"{identity.name[:60]}-{_digest(str(identity))}"

    def file_for_now() -> Path:
        state = _downloaded_commit(repo) if repo else _local_state(identity)
        return home / f"v{CONVERTER_VERSION}-{_digest(state)}.gguf"

    with refusing_os_errors(home, "read"):
        if (target := file_for_now()).exists():
            return target
        earlier = next(home.glob(f"v{CONVERTER_VERSION}-*.gguf"), None)
    if repo:
        if earlier and not _downloaded_commit(repo):  # the download was deleted to make room
            return earlier
        try:
            locate(repo)
        except Error as error:
            if not earlier:
                raise
            warn(f"running an earlier conversion: {error}")
            return earlier
        target = file_for_now()
    convert(model, target, layout="native", force=True, progress=progress)
    for stale in set(home.glob("*.gguf")) - {target}:
        stale.unlink(missing_ok=True)
    return target


def _local_state(folder: Path) -> object:
    if not (folder / ADAPTER_CONFIG).exists():
        return listing(folder)
    base = open_settings(folder).folder
    return listing(folder), origin(base) or listing(base)


def _downloaded_commit(repo: str) -> str | None:
    """Read directly: asking the Hub, or even importing its client, would double the start-up."""
    from huggingface_hub.constants import HF_HUB_CACHE

    reference = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs", "main")
    return reference.read_text() if os.access(reference, os.R_OK) else None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
