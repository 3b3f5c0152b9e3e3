"""Converts a checkpoint once for whatever wants to run it: losing nothing, or to a named type."""

import hashlib
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ggufsmith.checkpoint.adapter.applying import adapted
from ggufsmith.checkpoint.adapter.opening import locate_lora
from ggufsmith.checkpoint.adapter.settings import CONFIG_FILE as ADAPTER_CONFIG
from ggufsmith.checkpoint.folder import open_settings
from ggufsmith.checkpoint.gguf_files import find_gguf
from ggufsmith.checkpoint.hub import cached_commit, locate, origin
from ggufsmith.checkpoint.model_names import ModelName, model_name
from ggufsmith.container import Weights, read_gguf
from ggufsmith.convert.api import convert
from ggufsmith.convert.staleness import CONVERTER_VERSION, listing
from ggufsmith.errors import Error, warn
from ggufsmith.files import StrPath, real_path, refusing_os_errors
from ggufsmith.machine import cache_folder
from ggufsmith.progress import Progress
from ggufsmith.quant.mixes import mix_named


def runnable_weights(
    model: StrPath, progress: Progress | None = None, lora: StrPath | None = None
) -> Weights:
    """Messages then name `model` as the user did, not a file in the cache."""
    lora = None if lora is None else locate_lora(lora)  # so that a typo costs no conversion
    return adapted(replace(read_gguf(runnable_file(model, progress)), source=str(model)), lora)


def runnable_file(model: StrPath, progress: Progress | None = None) -> Path:
    """The GGUF file that `model` names, or else its conversion in the cache."""
    name = model_name(model) or ModelName(model)
    if not _was_converted(name) and (path := find_gguf(model)):
        return path
    return _conversion(name, _type(name), progress)


def with_type_made(model: str, progress: Progress | None = None) -> StrPath:
    """For what can read a checkpoint as it is, or refuses one: only a named type is converted."""
    if not (name := model_name(model)) or name.file:
        return model
    return runnable_file(model, progress) if name.tag else name.place


def _was_converted(name: ModelName) -> bool:
    """Then the repo is known to be a checkpoint, with no need to ask the Hub."""
    with suppress(Error, OSError):
        if name.repo and not name.file:
            identity = Path(name.repo)
            return any(_home(identity).glob(f"v*{_ending(identity, _type(name))}"))
    return False


def _type(name: ModelName) -> str | None:
    if not name.tag:
        return None
    try:
        mix = mix_named(name.tag)
    except Error as error:
        cause = f"has no {name.tag} file, and cannot be converted to {name.tag}"
        raise Error(cause, error.way_out, file=name.place) from error
    if mix.needs_importance:
        way_out = f"make it with `ggufsmith convert {name.place} -t {mix.name} --calibrate self`"
        raise Error(f"has no {mix.name} file, which needs calibrating", way_out, file=name.place)
    return mix.name


def _conversion(name: ModelName, type: str | None, progress: Progress | None) -> Path:
    repo = name.repo
    identity = Path(repo) if repo else real_path(locate(name.place))
    home, ending = _home(identity), _ending(identity, type)

    def file_for_now() -> Path:
        state = cached_commit(repo) if repo else _local_state(identity)
        return home / f"v{CONVERTER_VERSION}-{_digest(state)}{ending}"

    with refusing_os_errors(home, "read"):
        if (target := file_for_now()).exists():
            return target
        earlier = next(home.glob(f"v{CONVERTER_VERSION}-*{ending}"), None)
    if repo:
        if earlier and not cached_commit(repo):  # the download was deleted to make room
            return earlier
        try:
            locate(name.place)
        except Error as error:
            if not earlier:
                raise
            warn(f"running an earlier conversion: {error}")
            return earlier
        target = file_for_now()
    convert(name.place, target, type=type, layout="native", force=True, progress=progress)
    for stale in set(home.glob(f"*{ending}")) - {target}:
        stale.unlink(missing_ok=True)
    return target


def _home(identity: Path) -> Path:
    return cache_folder() / "converted" / f"{identity.name[:60]}-{_digest(str(identity))}"


def _ending(identity: Path, type: str | None) -> str:
    """A type's file has its usual name, since `quantize` names its outputs after it."""
    stem = re.sub(r"[^\w.+-]", "-", identity.name[:60])
    return f"/{stem}-{type}.gguf" if type else ".gguf"


def _local_state(folder: Path) -> object:
    if not (folder / ADAPTER_CONFIG).exists():
        return listing(folder)
    base = open_settings(folder).folder
    return listing(folder), origin(base) or listing(base)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
