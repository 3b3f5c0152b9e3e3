"""Reads a MODEL as people spell it: a folder or a repo, with a type or one of its files."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ggufsmith.files import StrPath, expanded_path

_HOST = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
_PART = r"\w[\w.-]*"
_REPO = re.compile(rf"(?:{_HOST})?((?:{_PART}/)?{_PART})/?", re.ASCII)
_FILE = re.compile(
    rf"(?P<host>{_HOST})?(?P<repo>{_PART}/{_PART})/"
    r"(?:(?:resolve|blob)/(?P<revision>refs/pr/\d+|[^/]+)/)?"
    r"(?P<file>[^?#]+\.(?i:gguf))(?:[?#].*)?",
    re.ASCII,
)
_TAGGED = re.compile(r"(.+):([\w.+-]{1,150})", re.DOTALL)


class ModelName(NamedTuple):
    """With no `repo`, the model is in the folder `place`."""

    place: StrPath  # the name without its tag or file
    repo: str | None = None
    tag: str = ""  # what follows the colon, which is usually a type
    file: str = ""
    revision: str | None = None  # that a file's address names


def repo_id(source: StrPath) -> str | None:
    """None for a Path, for anything that exists here, and for what cannot be an id."""
    found = isinstance(source, str) and len(source) < 200 and _REPO.fullmatch(source)
    return found[1] if found and not os.path.lexists(source) else None


def model_name(model: StrPath, home: Path = Path()) -> ModelName | None:
    """None for a file here, even a missing one. What exists under `home` wins over a repo."""
    text = os.fspath(model)

    def is_here(name: str) -> bool:
        return os.path.lexists(home / expanded_path(name))

    def in_place(place: StrPath, tag: str = "") -> ModelName | None:
        if is_here(os.fspath(place)):
            is_folder = os.path.isdir(home / expanded_path(place))  # noqa: PTH112
            return ModelName(place, tag=tag) if is_folder else None
        repo = isinstance(model, str) and len(text) < 400 and _REPO.fullmatch(os.fspath(place))
        return ModelName(place, repo[1], tag) if repo else None

    if "\0" in text or not text:
        return None
    if is_here(text):
        return in_place(model)
    if tagged := _TAGGED.fullmatch(text):
        return in_place(tagged[1], "" if tagged[2].lower() == "latest" else tagged[2])
    if isinstance(model, str) and (found := _FILE.fullmatch(text)):
        return _repo_file(found) if found["host"] or not is_here(found["repo"]) else None
    if text.lower().endswith(".gguf") and not re.match(_HOST, text):
        return None
    return in_place(model)


def _repo_file(found: re.Match[str]) -> ModelName:
    repo, file, revision = found["repo"], found["file"], found["revision"]
    if not revision:
        return ModelName(repo, repo, file=file)
    return ModelName(repo, repo, file=unquote(file), revision=unquote(revision))
