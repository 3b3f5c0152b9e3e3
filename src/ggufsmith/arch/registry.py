"""Finds the architecture of a config or a file. A new file in this package registers itself."""

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ggufsmith.arch.base import TRUE_ARCHITECTURE, Architecture
from ggufsmith.arch.config import Config
from ggufsmith.container import FLOAT_TYPES, Weights, scalar
from ggufsmith.errors import Error, listed, warn
from ggufsmith.graph import Graph, Tracer, Value

LAYOUTS = ("stock", "native")
_HADAMARD = "prism.hadamard.version"  # the weights expect rotated inputs, in any architecture


@cache
def architectures() -> list[type[Architecture]]:
    found = []
    for entry in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{entry.name}")
        for item in vars(module).values():
            if isinstance(item, type) and issubclass(item, Architecture) and "name" in vars(item):
                found.append(item)
    return list(dict.fromkeys(found))


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise Error(f"there is no layout {layout!r}", f"choose {' or '.join(LAYOUTS)}")


def from_config(config: Config, layout: str = "stock") -> Architecture:
    """The class name decides before `model_type`, which re-saved checkpoints get wrong."""
    check_layout(layout)
    classes, model_type = config.values.get("architectures"), config.optional("model_type", str)
    named = str(classes[0]) if isinstance(classes, list) and classes else ""
    # A bare model, saved without its head, is the same checkpoint when the head is tied.
    bare = not named or (named.endswith("Model") and "auto_map" not in config.values)
    families = [cls for cls in architectures() if not cls.stands_for]
    matches = [cls for cls in families if named in cls.checkpoint_classes]
    matches += [cls for cls in families if bare and model_type in cls.model_types]
    if not matches:
        known = sorted(cls.checkpoint_classes[0] for cls in families)
        cause = f"unknown architecture {named or model_type}"
        raise Error(cause, f"the known ones are {', '.join(known)}", file=config.source)
    config.require("is_causal", [True])
    with _refusing_nonsense(config.source, "check the config against the base model's"):
        settings = {**matches[0].config_defaults, **config.values}
        native = matches[0].from_config(Config(config.source, settings))
        return (native.stock_form() if layout == "stock" else native).assembled()


def from_weights(weights: Weights) -> Architecture:
    name = scalar(weights, "general.architecture", str)
    true_name = scalar(weights, TRUE_ARCHITECTURE, str)
    for cls in architectures():
        if (cls.name, cls.stands_for) == (name, true_name):
            with _refusing_nonsense(
                weights.source, "convert the model again, or run it in llama.cpp"
            ):
                if _HADAMARD in weights.metadata:
                    raise ValueError(f"{_HADAMARD} is not implemented")
                return cls.read_keys(cls.name, weights).assembled()
    known = ", ".join(sorted({cls.stands_for or cls.name for cls in architectures()}))
    cause = f"cannot run the architecture {true_name or name}"
    raise Error(cause, f"the known ones are {known}", file=weights.source)


def trace(weights: Weights) -> Graph:
    """The forward pass over these weights, once they are known to fit the table."""
    architecture = from_weights(weights)
    if problems := list(departures(architecture, weights)):
        raise Error(listed(problems, separator="; "), "convert it again", file=weights.source)
    if assumed := [
        f"{k} = {v:g}" for k, v in architecture.assumed_keys(architecture.name, weights)
    ]:
        warn(
            f"{weights.source} is outdated and lacks keys; assuming {', '.join(assumed)}, "
            "as in the published models"
        )
    tracer = Tracer(weights.tensors)
    with _refusing_nonsense(weights.source, "convert the model again"):
        tokens = Value(0)  # a stand-in: the embedding reads the batch
        return tracer.finish(architecture.parts().forward(tracer, tokens))


def departures(architecture: Architecture, weights: Weights) -> Iterator[str]:
    unclaimed = dict(weights.tensors)
    embedding = unclaimed.get("token_embd.weight")
    vocabulary = embedding.shape[0] if embedding else 0
    tokens = weights.metadata.get("tokenizer.ggml.tokens")
    if embedding and (not vocabulary or (isinstance(tokens, list) and len(tokens) > vocabulary)):
        yield f"token_embd.weight has {vocabulary} rows, too few for the vocabulary"
    for row in architecture.table():
        if tensor := unclaimed.pop(row.name, None):
            if mismatch := row.mismatch(tensor, vocabulary):
                yield f"{row.name} {mismatch}"
            elif not (tensor.type in FLOAT_TYPES or tensor.type.quantized):
                yield f"{row.name} is stored as {tensor.type}"
        elif row.when is None:
            yield f"{row.name} is missing"
    yield from (f"{name} is no part of {architecture.name}" for name in unclaimed)


@contextmanager
def _refusing_nonsense(source: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError) as error:
        raise Error(f"unusable hyperparameters: {error}", way_out, file=source) from error
