"""Turns a SOURCE, which is a folder or a Hugging Face repo id, into a folder.

A repo's files live in the Hugging Face cache, where transformers finds them too.
"""

import glob
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ggufsmith.checkpoint.digests import RepoFile, keep_listing, kept_listing, unsound
from ggufsmith.checkpoint.gguf_choice import gguf_models, is_checkpoint
from ggufsmith.checkpoint.model_names import model_name, repo_id
from ggufsmith.checkpoint.packed import SIDE_FILES
from ggufsmith.checkpoint.weight_files import (
    adapter_files,
    is_index,
    model_files,
    names_in,
    other_form,
)
from ggufsmith.errors import Error, TransientError, error_line, warn
from ggufsmith.files import StrPath, expanded_path, read_text, real_path, refusing_os_errors
from ggufsmith.inputs import protect
from ggufsmith.machine import cache_folder
from ggufsmith.outputs import check_free_space

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = re.compile(
    r"(config|(generation|tokenizer)_config|tokenizer|tekken|vocab|added_tokens|modules"
    r"|special_tokens_map|chat_template|hadamard_packing|(\w[\w.-]*/)?adapter_config)\.json"
    r"|(sentence_bert_config|config_sentence_transformers|\d+_\w+/config)\.json"
    r"|(merges|vocab)\.txt|tokenizer\.model|README\.md"
    r"|(chat_template|additional_chat_templates/[\w.-]+)\.jinja"
)
# Of a folder, even those that this conversion passes over.
_CHECKPOINT_FILES = re.compile(
    rf"{_SMALL_FILES.pattern}|.*\.(safetensors|index\.json)|(pytorch|adapter)_model.*\.bin"
)
# How long to wait for the Hub's answer; not long, when there is a copy to fall back on.
_SECONDS, _SECONDS_IF_CACHED = 30, 3
CHECK_THE_LINE = "check the connection and any proxy or mirror, and run this again"


Listing = dict[str, RepoFile]  # by name


class Origin(NamedTuple):
    repo: str
    commit: str


def locate(source: StrPath, revision: str | None = None, *, weights: bool = True) -> Path:
    """Of a repo, only the files that a conversion reads are fetched."""
    repo = repo_id(source)
    folder = _fetch(repo, revision, weights) if repo else _local_folder(source, revision)
    protect(folder / name for name in names_in(folder) if _CHECKPOINT_FILES.fullmatch(name))
    return folder


def _local_folder(source: StrPath, revision: str | None) -> Path:
    folder = expanded_path(source)
    with refusing_os_errors(source, "read"):
        if not folder.exists():
            _refuse_gguf_name(source)
            raise Error("no such folder", "name a checkpoint folder or a repo id", file=source)
        if not folder.is_dir():
            raise Error("is a file", "name the checkpoint's folder", file=source)
        if revision:
            raise Error("is a folder, which has no revisions", "leave out --revision", file=source)
        if (folder / "snapshots").is_dir() and (main := folder / "refs" / "main").exists():
            return folder / "snapshots" / Path(read_text(main, watch=False).strip()).name
    return folder


def _refuse_gguf_name(source: StrPath) -> None:
    if (name := model_name(source)) and (name.tag or name.file):
        way_out = f"name a checkpoint with no type after it, such as {name.place}"
        if name.file:
            way_out = "name the checkpoint's repo; `run` and `quantize` take the file as it is"
        raise Error("names a GGUF file, and this needs a checkpoint", way_out, file=source)
    if name and name.place != source:  # it ends in :latest
        raise Error("a checkpoint has no tags", f"name {name.place}", file=source)


def locate_adapter(source: StrPath) -> Path:
    """A repo may hold a whole model too, which is not fetched."""
    folder = locate(source, weights=False)
    if (repo := repo_id(source)) and not adapter_files(names_in(folder)):
        commit, listing = _listing(repo, None)
        folder = download(repo, None, commit, _part(listing, adapter_files(listing)))
    return folder


def origin(folder: Path) -> Origin | None:
    """Where a folder in the Hugging Face cache came from."""
    *_, repo, snapshots, commit = ("", "", *real_path(folder).parts)
    if repo.startswith("models--") and snapshots == "snapshots" and _COMMIT.fullmatch(commit):
        return Origin(repo.removeprefix("models--").replace("--", "/"), commit)
    return None


def shown_name(folder: Path) -> str:
    """For a message: a folder in the Hugging Face cache goes by its repo's id."""
    return found.repo if (found := origin(folder)) else str(folder)


def file_sizes(repo: str, revision: str | None = None) -> dict[str, int]:
    """The bytes of each file that a conversion reads. Fetches no weights."""
    commit, listing = _listing(repo, revision)
    folder = download(
        repo, revision, commit, _part(listing, ["config.json", *filter(is_index, listing)])
    )
    files = _part(listing, [*_small_files(listing), *_weight_files(folder, listing)])
    return {name: file.size for name, file in files.items()}


def has_weights(folder: Path) -> bool:
    """Whether all the weights of the model, or of the adapter, are in this folder."""
    files = _weight_files(folder, names_in(folder))
    return bool(files) and all((folder / name).exists() for name in files)


@contextmanager
def droppable_downloads() -> Iterator[None]:
    """Meanwhile files go into their repo's own folder. By default, the client keeps large ones in
    a store for all repos, from which it deletes only whole revisions."""
    from huggingface_hub import constants

    before = getattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", False)  # older clients have no store
    constants.HF_HUB_DISABLE_SHARED_BLOBS = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_SHARED_BLOBS = before


def drop_weights(folder: Path, names: Collection[str] = ()) -> None:
    """Delete a cached repo's weights, or these files, but no data that another revision shares."""
    if origin(folder) is None:
        raise ValueError(f"{folder} is not in the Hugging Face cache")
    with refusing_os_errors(folder, "write"):
        links = [folder / name for name in names or _weight_files(folder, names_in(folder))]
        blobs = {link.resolve() for link in links}
        for link in links:
            link.unlink(missing_ok=True)
        for blob in blobs - {path.resolve() for path in folder.parent.rglob("*")}:
            if blob.parent == folder.resolve().parents[1] / "blobs":
                blob.unlink(missing_ok=True)


def _fetch(repo: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import constants

    cached = _cached_snapshot(repo, revision)
    if cached and weights and not has_weights(cached):
        cached = None
    if cached and revision == cached.name and _is_whole(cached):
        return cached
    if cached and constants.HF_HUB_OFFLINE:
        return _checked_copy(cached)
    try:
        commit, listing = _listing(repo, revision, has_copy=bool(cached))
    except Error as error:
        if not cached:
            raise
        warn(error_line(error.cause, "using the cached copy", error.file))
        return _checked_copy(cached)
    folder = download(repo, revision, commit, _part(listing, _small_files(listing)))
    files = _weight_files(folder, listing)
    # An adapter's weights show that it is one. Others are checked if they are here.
    if not weights and files != adapter_files(listing):
        files = [name for name in files if (folder / name).exists()]
    return download(repo, revision, commit, _part(listing, files))


def _is_whole(snapshot: Path) -> bool:
    """The cache fills file by file, so weights that another program fetched prove nothing."""
    small = _small_files(kept_listing(snapshot.name))
    is_here = small and all((snapshot / name).exists() for name in small)
    return bool(is_here) and not _spoiled(snapshot) and has_weights(snapshot)


def _checked_copy(snapshot: Path) -> Path:
    refuse_spoiled(snapshot, _spoiled(snapshot))
    return snapshot


def refuse_spoiled(snapshot: Path, names: list[str]) -> None:
    """For files that cannot be fetched again now."""
    if names:
        way_out = "run this with a network to fetch it again, or name its folder to use it as it is"
        raise Error("is not the file that Hugging Face has", way_out, file=snapshot / names[0])


def _spoiled(snapshot: Path) -> list[str]:
    """Of the files that a conversion reads, by the listing from when the Hub was last asked."""
    listing = kept_listing(snapshot.name)
    small = unsound(snapshot, _part(listing, _small_files(listing)))
    return small or unsound(snapshot, _part(listing, _weight_files(snapshot, names_in(snapshot))))


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "adapter_config.json"):
        with suppress(ValueError, OSError):
            if isinstance(path := try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(path).parent
    return None


def snapshots_folder(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")


def cached_commit(repo: str, revision: str | None = None) -> str | None:
    """Read directly: asking the Hub, or even importing its client, would double the start-up."""
    commit = revision or "main"
    with suppress(OSError, ValueError):
        commit = (snapshots_folder(repo).with_name("refs") / commit).read_text().strip()
    return commit if _COMMIT.fullmatch(commit) else None


def ask_for_listing(
    repo: str, revision: str | None, *, has_copy: bool = False
) -> tuple[str, Listing]:
    """The revision's commit, and all its files."""
    from huggingface_hub import HfApi

    seconds = _SECONDS_IF_CACHED if has_copy else _SECONDS
    with hub_trouble(repo, revision):
        info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=seconds)
        listing = {file.rfilename: RepoFile.of(file) for file in info.siblings}
        if not _COMMIT.fullmatch(info.sha):
            raise ValueError("its answer names no commit")
    keep_listing(info.sha, listing)
    return info.sha, listing


def _listing(repo: str, revision: str | None, *, has_copy: bool = False) -> tuple[str, Listing]:
    commit, listing = ask_for_listing(repo, revision, has_copy=has_copy)
    if gguf_models(listing) and not is_checkpoint(listing, weights=False):
        way_out = "name the checkpoint's repo; `run` and `quantize` take this one as it is"
        raise Error("holds GGUF files, and no checkpoint", way_out, file=repo)
    if not listing.keys() & {"config.json", "adapter_config.json"}:
        raise Error(
            *other_form(listing) or ("has no config.json", "name a model's repo"), file=repo
        )
    return commit, listing


def download(repo: str, revision: str | None, commit: str, files: Listing) -> Path:
    """The commit's folder, with these files in it. One that arrives garbled gets another try."""
    from huggingface_hub import snapshot_download

    folder = snapshots_folder(repo) / commit

    def lacking() -> list[str]:
        return [name for name in files if not (folder / name).exists()] + unsound(folder, files)

    names = lacking()
    if not names and (not files or cached_commit(repo, revision) == commit):
        return folder
    for name in filter(lambda name: (folder / name).exists(), names):
        _keep_before_replacing(folder / name)
    for _ in range(2):
        check_free_space(folder, sum(files[name].size for name in names), f"downloading {repo}")
        with hub_trouble(repo, revision):
            snapshot_download(
                repo,
                revision=revision,
                allow_patterns=list(map(glob.escape, names or files)),
                force_download=any((folder / name).exists() for name in names),
            )
        if not (names := lacking()):
            return folder
    with refusing_os_errors(folder, "write"):  # other programs would trust them
        for path in [each for name in names for each in (real_path(folder / name), folder / name)]:
            path.unlink(missing_ok=True)
    raise TransientError(f"{names[0]} did not arrive whole", CHECK_THE_LINE, file=repo)


def _keep_before_replacing(path: Path) -> None:
    """It may have been edited or saved over, and not garbled."""
    with refusing_os_errors(path, "write"):
        status = path.stat()
        kept = cache_folder() / "replaced" / f"{status.st_ino}-{status.st_mtime_ns}.{path.name}"
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.unlink(missing_ok=True)
        try:
            kept.hardlink_to(real_path(path))  # the download is renamed over it
        except OSError:
            shutil.copyfile(path, kept)
    cause = "is not the file that Hugging Face has, so it is fetched again"
    warn(f"{path}: {cause}; that version is kept as {kept}")


@contextmanager
def hub_trouble(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the client raises its transport's errors as well as its own
        # A refusal during a download arrives as the cause of a file's absence.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise _hub_error(cause or error, repo, revision) from error


def _hub_error(cause: BaseException, repo: str, revision: str | None) -> Error:
    from huggingface_hub import errors

    kind, status = Error, getattr(getattr(cause, "response", None), "status_code", 0)
    if isinstance(cause, errors.GatedRepoError):
        what, way_out = "this repo is gated", f"accept its terms at https://huggingface.co/{repo}"
        way_out += ", then log in with `hf auth login` or set HF_TOKEN"
    elif isinstance(cause, errors.RevisionNotFoundError):
        what, way_out = f"has no revision {revision}", "check --revision"
    elif status in (402, 403) and not isinstance(cause, errors.RepositoryNotFoundError):
        said = getattr(cause, "server_message", None) or f"HTTP {status}"
        what = f"no such folder, and Hugging Face refuses it ({said!s:.300})"
        way_out = "check the name, and the permissions and limits of your account and token"
    elif isinstance(cause, errors.HFValidationError) or status in (400, 401, 403, 404, 410):
        what = "no such folder, and no such repo on Hugging Face"
        way_out = "check the name, and for a private repo log in with `hf auth login`"
    elif isinstance(cause, errors.OfflineModeIsEnabled):
        what, way_out = "no such folder and no complete cached copy", "unset HF_HUB_OFFLINE"
    elif isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError):
        what = f"cannot write to the Hugging Face cache ({cause.strerror})"
        way_out = "make room there, or move it with HF_HOME"
    else:
        said = f"HTTP {status}" if status else f"{type(cause).__name__}: {cause!s:.80}"
        kind, what = TransientError, f"Hugging Face could not be reached, or broke off ({said})"
        way_out = "check the connection and run this again, which keeps the files that are complete"
    return kind(what, way_out, file=repo)


def _small_files(names: Collection[str]) -> list[str]:
    indexes = [name for name in names if is_index(name) and "/" not in name]
    return [name for name in names if _SMALL_FILES.fullmatch(name) or name in SIDE_FILES] + indexes


def _weight_files(folder: Path, names: Collection[str]) -> list[str]:
    top = [name for name in names if "/" not in name]
    return model_files(folder, top) or adapter_files(top)


def _part(listing: Listing, names: Collection[str]) -> Listing:
    return {name: listing[name] for name in names if name in listing}
