"""What tells whether a conversion would still come out the same."""

import re
from pathlib import Path

from ggufsmith.checkpoint.weight_files import model_files
from ggufsmith.files import refusing_os_errors

# Raising this makes every cached conversion and every batch's output stale.
CONVERTER_VERSION = 2
# Logs, job files and outputs often lie beside a checkpoint, and are no part of it.
_MAY_BE_READ = re.compile(
    r"(?!report\.json$).*\.(safetensors|bin|pt|pth|json|model|jinja)"
    r"|(merges|vocab)\.txt|README\.md"
)


def listing(folder: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of each file of a checkpoint."""
    with refusing_os_errors(folder, "read"):
        names = {file.name for file in folder.iterdir() if _MAY_BE_READ.fullmatch(file.name)}
        names.update(model_files(folder, names))  # an index may name shards in a subfolder
        for pattern in ("additional_chat_templates/*.jinja", "*_Pooling/config.json"):
            names.update(str(file.relative_to(folder)) for file in folder.glob(pattern))
        found = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
    return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in found.items())
