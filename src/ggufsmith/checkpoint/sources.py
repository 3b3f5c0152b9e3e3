"""Opens whatever names a model: a GGUF file, a checkpoint folder or a repo id."""

from pathlib import Path

from ggufsmith.checkpoint.folder import open_checkpoint, open_settings
from ggufsmith.checkpoint.hub import has_weights
from ggufsmith.checkpoint.view import as_outline, as_weights
from ggufsmith.container import Weights, read_gguf
from ggufsmith.files import StrPath, refusing_os_errors


def names_gguf(model: StrPath) -> bool:
    path = Path(model)
    with refusing_os_errors(model, "read"):
        return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def open_weights(model: StrPath) -> Weights:
    return read_gguf(model) if names_gguf(model) else as_weights(open_checkpoint(model))


def open_keys(model: StrPath) -> Weights:
    """For the metadata alone. A repo's weights are fetched only if an adapter may resize them."""
    if not names_gguf(model):
        settings = open_settings(model)
        if not (settings.adapter or has_weights(settings.folder)):
            return as_outline(settings)
    return open_weights(model)
