"""Finds the GGUF file that a MODEL names: here, in the Hugging Face cache, or on the Hub."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ggufsmith.checkpoint import hub
from ggufsmith.checkpoint.digests import kept_listing, unsound
from ggufsmith.checkpoint.gguf_choice import (
    gguf_models,
    is_checkpoint,
    is_gguf,
    no_such_model,
    shards_of,
    tagged_model,
)
from ggufsmith.checkpoint.model_names import ModelName, model_name
from ggufsmith.checkpoint.remote.headers import read_remote_gguf
from ggufsmith.checkpoint.weight_files import names_in
from ggufsmith.container import Weights
from ggufsmith.errors import Error, error_line, listed, warn
from ggufsmith.files import StrPath, refusing_os_errors


def find_gguf(
    model: StrPath, revision: str | None = None, *, weights: bool = True, fetch: bool = True
) -> Path | None:
    """The file, or its first shard, which is fetched if need be. None means a checkpoint.

    `revision` wins over the one in an address. Without `weights`, a config and a tokenizer
    are enough to make a checkpoint. Without `fetch`, the path may be only where it would go.
    """
    if (name := model_name(model)) is None:
        path = Path(model)
        with refusing_os_errors(model, "read"):
            return path if path.is_file() or path.suffix.lower() == ".gguf" else None
    if not name.repo:
        folder = hub.locate(name.place, revision)
        files = _chosen(name, _names_under(folder), weights)
        return folder / files[0] if files else None
    if not _may_hold_gguf(name):
        return None
    with _as_a_file(name, model):
        return _fetch(name, name.repo, revision or name.revision, weights, fetch)


def require_gguf(model: StrPath, revision: str | None = None) -> Path:
    """For what takes no checkpoint. The reader explains whatever else is wrong with a path."""
    if path := find_gguf(model, revision):
        return path
    if (name := model_name(model)) and (name.tag or "/" in (name.repo or "")):
        way_out = f"make one with `ggufsmith convert {name.place} -t {name.tag or 'TYPE'}`"
        raise Error("is a checkpoint, and this needs a GGUF file", way_out, file=model)
    return Path(model)


def remote_header(model: StrPath, revision: str | None = None) -> Weights | None:
    """None unless `model` names GGUF files that are on the Hub, and not in the cache."""
    name = model_name(model)
    if not (name and name.repo and _may_hold_gguf(name)):
        return None
    revision = revision or name.revision
    if _cached(name, name.repo, revision, weights=True):
        return None
    with _as_a_file(name, model):
        commit, listing = hub.ask_for_listing(name.repo, revision)
        files = _listed_files(name, name.repo, listing, weights=True)
        return read_remote_gguf(hub.Origin(name.repo, commit), files) if files else None


def _may_hold_gguf(name: ModelName) -> bool:
    """Only the Hub's oldest checkpoints have no owner."""
    return "/" in (name.repo or "") or bool(name.tag)


@contextmanager
def _as_a_file(name: ModelName, model: StrPath) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if name.file and error.cause.startswith("no such folder"):  # it may be a mistyped path
            cause = error.cause.replace("folder", "file", 1)
            raise type(error)(cause, error.way_out, file=model) from error
        raise


def _fetch(
    name: ModelName, repo: str, revision: str | None, weights: bool, fetch: bool
) -> Path | None:
    from huggingface_hub import constants

    cached = _cached(name, repo, revision, weights)
    if cached:
        snapshot, files = cached
        if not files and not name.tag:  # what reads the checkpoint asks the Hub itself
            return None
        if constants.HF_HUB_OFFLINE:
            return _checked(snapshot, files)
        if revision == snapshot.name and kept_listing(revision) and not _spoiled(snapshot, files):
            return _checked(snapshot, files)
    try:
        commit, listing = hub.ask_for_listing(repo, revision, has_copy=bool(cached))
    except Error as error:
        if not cached:
            raise
        if cached[1]:
            warn(error_line(error.cause, "using the cached copy", error.file))
        return _checked(*cached)
    wanted = _listed_files(name, repo, listing, weights)
    if wanted and not fetch:
        return hub.snapshots_folder(repo) / commit / next(iter(wanted))
    return hub.download(repo, revision, commit, wanted) / next(iter(wanted)) if wanted else None


def _listed_files(name: ModelName, repo: str, listing: hub.Listing, weights: bool) -> hub.Listing:
    files = _chosen(name, listing, weights)
    if missing := [file for file in files if file not in listing]:
        raise Error(f"lacks the shard {listed(missing)}", "choose another type", file=repo)
    return {file: listing[file] for file in files}


def _chosen(name: ModelName, names: Collection[str], weights: bool) -> list[str]:
    """All the model's shards; or none, if it is for a checkpoint's reader to open or to refuse."""
    if name.file:
        if name.file not in names or not is_gguf(name.file):
            raise no_such_model(names, name.file, name.place)
        return shards_of(name.file)
    if not name.tag and is_checkpoint(names, weights):
        return []
    if model := tagged_model(names, name.tag, name.place):
        return shards_of(model)
    if gguf_models(names) and not is_checkpoint(names, weights):
        raise no_such_model(names, name.tag, name.place)
    return []


def _cached(
    name: ModelName, repo: str, revision: str | None, weights: bool
) -> tuple[Path, list[str]] | None:
    """A snapshot with all the chosen files, of which a checkpoint has none.

    Each type lies under the commit that was the latest when it was fetched.
    """
    snapshots = hub.snapshots_folder(repo)
    commit = hub.cached_commit(repo, revision)
    candidates = [snapshots / commit] if commit else []
    with suppress(OSError):
        if revision in (None, "main"):
            candidates += sorted(snapshots.iterdir(), key=lambda path: -path.stat().st_mtime)
    for snapshot in candidates:
        with suppress(Error, OSError):
            names = kept_listing(snapshot.name).keys() or _names_under(snapshot)
            files = _chosen(name, names, weights)
            if files and all((snapshot / file).exists() for file in files):
                return snapshot, files
            if not files and snapshot.name == commit and is_checkpoint(names, weights):
                return snapshot, []
    return None


def _checked(snapshot: Path, files: list[str]) -> Path | None:
    hub.refuse_spoiled(snapshot, _spoiled(snapshot, files))
    return snapshot / files[0] if files else None


def _spoiled(snapshot: Path, files: list[str]) -> list[str]:
    listing = kept_listing(snapshot.name)
    return unsound(snapshot, {file: listing[file] for file in files if file in listing})


def _names_under(folder: Path) -> set[str]:
    """Publishers give each large type a subfolder. One that holds a checkpoint is another model."""
    names = {name for name in names_in(folder) if not is_gguf(name) or (folder / name).is_file()}
    with refusing_os_errors(folder, "read"):
        below = [path for path in folder.glob("*/*.gguf") if path.is_file()]
        own = [path for path in below if not path.with_name("config.json").exists()]
    return names | {path.relative_to(folder).as_posix() for path in own}
