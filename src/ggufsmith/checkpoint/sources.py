"""Opens whatever names a model: GGUF files or a checkpoint, here or on the Hub."""

from dataclasses import replace

from ggufsmith.checkpoint.folder import open_checkpoint, open_settings
from ggufsmith.checkpoint.gguf_files import find_gguf
from ggufsmith.checkpoint.hub import has_weights
from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.checkpoint.view import as_outline, as_weights
from ggufsmith.container import Weights, read_gguf
from ggufsmith.files import StrPath


def open_weights(model: StrPath) -> Weights:
    """A checkpoint is seen as it is, so one that is named with a type is refused."""
    if path := find_gguf(model):
        return replace(read_gguf(path), source=str(model))
    return as_weights(open_checkpoint(model))


def open_keys(model: StrPath) -> Weights:
    """For the metadata alone. A repo's weights are fetched only if an adapter may resize them."""
    if path := find_gguf(model, weights=False):
        return replace(read_gguf(path), source=str(model))
    model = name.place if (name := model_name(model)) else model  # a type changes no token
    settings = open_settings(model)
    if settings.adapter or has_weights(settings.folder):
        return as_weights(open_checkpoint(model))
    return as_outline(settings)
