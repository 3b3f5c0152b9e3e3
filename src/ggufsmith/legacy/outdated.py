"""Gives an early GGUF file the keys that files of its architecture have had since."""

from contextlib import suppress
from dataclasses import replace

from ggufsmith import arch
from ggufsmith.arch.base import Architecture
from ggufsmith.container import Weights
from ggufsmith.errors import Error, warn
from ggufsmith.text import keys
from ggufsmith.text.table import TokenTable


def known_architecture(weights: Weights) -> Architecture | None:
    with suppress(Error):
        return arch.from_weights(weights)
    return None


def with_current_keys(weights: Weights) -> Weights:
    """Says which it adds."""
    if (architecture := known_architecture(weights)) is None:
        return weights
    added = dict(architecture.assumed_keys(architecture.name, weights))
    if architecture.name == "gemma2" and keys.ADD_SPACE_PREFIX not in weights.metadata:
        added[keys.ADD_SPACE_PREFIX] = False
    if added:
        settings = ", ".join(f"{key} = {value}" for key, value in added.items())
        warn(f"{weights.source}: adding {settings}, as in the published models; --set gives others")
    model = weights.metadata.get(keys.MODEL)
    if isinstance(model, str) and model == keys.BYTE_LEVEL and keys.PRE not in weights.metadata:
        pre = TokenTable(weights).rules.pre  # which says what it assumes
        if pre == "gpt-2" and architecture.tokenizer_class != "GPT2":  # a mere guess, then
            warn(f"{weights.source}: leaving {keys.PRE} unset; --tokenizer or --set gives it")
        else:
            added[keys.PRE] = pre
    return replace(weights, metadata=weights.metadata | added)
