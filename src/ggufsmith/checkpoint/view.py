"""A checkpoint seen through its architecture's table, which makes it `Weights`."""

import re
from dataclasses import replace

from ggufsmith import arch
from ggufsmith.arch.base import Architecture
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.general import general_keys, sampling_keys
from ggufsmith.container.types import FLOAT_TYPES
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.errors import Error, listed
from ggufsmith.text.vocabulary import read_vocabulary

# What saving a bare model leaves out of a name, and what wrapping it for training puts in.
_WRAPPERS = re.compile(r"^(?:(?:model|transformer|module|_orig_mod)\.)+")


def as_weights(checkpoint: Checkpoint, layout: str = "stock") -> Weights:
    """Checks every name and shape, and reads no weight."""
    architecture = arch.from_config(checkpoint.config, layout)
    tensors = map_tensors(architecture, checkpoint)
    vocabulary = tensors["token_embd.weight"].rows
    metadata = architecture.metadata()
    metadata[f"{architecture.name}.vocab_size"] = vocabulary
    metadata |= general_keys(checkpoint, tensors) | sampling_keys(checkpoint)
    metadata |= read_vocabulary(checkpoint.folder, checkpoint.config.values, vocabulary)
    return Weights(checkpoint.source, metadata, tensors)


def map_tensors(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors under their GGUF names; or one error with all that does not fit the table."""
    held = {_bare(name): tensor for name, tensor in checkpoint.tensors.items()}
    rows = [row for row in architecture.table() if row.when is not False]
    problems: list[str] = []
    tensors: dict[str, Tensor] = {}
    for row in rows:
        if missing := [name for name in row.sources if _bare(name) not in held]:
            problems += [f"{name} is missing" for name in missing]
            continue
        sources = [held[_bare(name)] for name in row.sources]
        try:
            if other := {source.type for source in sources} - set(FLOAT_TYPES):
                raise ValueError(f"is stored as {other.pop()}")
            made = row.transform(*sources) if row.transform else sources[0]
            tensors[row.name] = replace(made, name=row.name)
            embedding = tensors.get("token_embd.weight", made)
            if mismatch := row.mismatch(made, embedding.shape[0]):
                raise ValueError(mismatch)
        except ValueError as error:
            problems.append(f"{' with '.join(row.sources)} {error}")

    # A tied head may be stored all the same.
    claimed = {_bare(name) for row in rows for name in row.sources} | {"lm_head.weight"}
    for name, tensor in held.items():
        if name not in claimed and not name.endswith(architecture.leftovers):
            problems.append(f"{tensor.name} is no part of {architecture.name}")
    if problems:
        raise Error(
            f"{checkpoint.source}: the tensors do not fit config.json: "
            f"{listed(problems, separator='; ')}; use the config that they were saved with"
        )
    return tensors


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)
