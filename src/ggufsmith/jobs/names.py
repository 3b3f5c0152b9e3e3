"""What a job's model and its folders are called."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ggufsmith.checkpoint.hub import origin
from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.checkpoint.runs import folder_name
from ggufsmith.container import whole_path
from ggufsmith.errors import Error
from ggufsmith.files import name_as_text, read_json
from ggufsmith.inputs import untracked
from ggufsmith.quant.mixes import without_type

REPORT, SIDE_FOLDER = "report.json", ".ggufsmith"  # in the output
MANIFEST = "manifest.json"  # in a model's folder
_GGUF_SUFFIX = re.compile(r"(?<=.)[-._]GGUF$", re.IGNORECASE)
_NAME = re.compile(r"[^\W_][\w.+()@= -]{0,150}")


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name != REPORT


def default_name(source: str, output: Path, is_shared: bool) -> str:
    """A trainer's folder is named after its run, as by `convert`, and GGUF files after their model.
    But the name says where a job's work is, and stored state may go by the source's own.

    `is_shared` says that another model of the batch would have the same name.
    """
    named = model_name(source)
    if not named or named.file:
        file = whole_path(Path(named.file if named else source))
        return _of_the_model(file.name.removesuffix(".gguf"), output, is_shared)
    folder = Path(named.place)
    if named.tag or _GGUF_SUFFIX.search(folder.name):
        return _of_the_model(folder.name, output, is_shared)
    if named.repo or origin(folder) or not is_name(by_run := folder_name(folder)):
        return folder.name
    earlier, later = (_signs_of_work(folder, output, name) for name in (folder.name, by_run))
    return folder.name if earlier > later or (is_shared and not later) else by_run


def _of_the_model(own: str, output: Path, is_shared: bool) -> str:
    """Without the -GGUF or the type that it ends in."""
    is_in_use = os.path.lexists(output / SIDE_FOLDER / f"{own}.json")
    return own if is_shared or is_in_use else without_type(_GGUF_SUFFIX.sub("", own))


def _signs_of_work(source: Path, output: Path, name: str) -> int:
    """2 for a finished folder of this source, and 1 for a job that has not got that far."""
    with suppress(Error), untracked():
        return 2 * (read_json(output / name / MANIFEST).get("source") == name_as_text(source.name))
    return os.path.lexists(output / SIDE_FOLDER / f"{name}.json")
