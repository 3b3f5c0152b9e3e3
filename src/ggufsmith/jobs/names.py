"""What a job's model and its folders are called."""

import re
from pathlib import Path

from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.container import whole_path

REPORT, SIDE_FOLDER = "report.json", ".ggufsmith"  # in the output
MANIFEST = "manifest.json"  # in a model's folder
_NAME = re.compile(r"[^\W_][\w.+()@= -]{0,150}")


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name != REPORT


def default_name(source: str, output: Path, is_shared: bool) -> str:
    named = model_name(source)
    if not named or named.file:
        return whole_path(Path(named.file if named else source)).name.removesuffix(".gguf")
    return Path(named.place).name
