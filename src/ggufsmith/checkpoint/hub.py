"""Turns a SOURCE, which is a folder or a Hugging Face repo id, into a folder."""

import re
from fnmatch import fnmatch
from pathlib import Path

from ggufsmith.errors import Error
from ggufsmith.files import StrPath

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model", "README.md")
# Repos often hold the same weights in several forms; only the first form found is fetched.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def locate(source: StrPath, revision: str | None = None) -> Path:
    folder = Path(source)
    if folder.is_dir():
        return folder
    if folder.exists():
        raise Error(f"{source}: is a file; name the checkpoint's folder")
    if not isinstance(source, str) or not _REPO_ID.fullmatch(source):
        raise Error(f"{source}: no such folder; name a checkpoint folder or a repo id (OWNER/NAME)")
    return _fetch(source, revision)


def _fetch(repo: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    try:
        names = [name for name in hub.list_repo_files(repo, revision=revision) if "/" not in name]
        forms = ([name for name in names if fnmatch(name, form)] for form in _WEIGHT_FILES)
        wanted = [name for name in names if any(fnmatch(name, kind) for kind in _SMALL_FILES)]
        wanted += next((form for form in forms if form), [])
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=wanted))
    except Exception as error:  # the client raises its transport's errors as well as its own
        raise Error(
            f"{repo}: no such folder, and Hugging Face did not give it ({type(error).__name__}); "
            "check the name and the connection"
        ) from error
