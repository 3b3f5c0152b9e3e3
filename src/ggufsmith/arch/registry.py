"""Finds the architecture of a config or a file. A new file in this package registers itself."""

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from ggufsmith.arch import storage
from ggufsmith.arch.adapted import products_of, refuse_adapter
from ggufsmith.arch.base import TRUE_ARCHITECTURE, Architecture
from ggufsmith.arch.config import Config
from ggufsmith.arch.embedder import POOLED_BY, POOLINGS, Embedder
from ggufsmith.arch.identity import identify
from ggufsmith.arch.inherited import check_cache, refuse_unimplemented
from ggufsmith.arch.wrappers import text_config
from ggufsmith.container import Tensor, Weights, scalar
from ggufsmith.container.values import is_same_value
from ggufsmith.errors import Error, listed, warn
from ggufsmith.graph import Graph, Tracer, Value

LAYOUTS = ("stock", "native")
_HADAMARD = "prism.hadamard.version"  # the weights expect rotated inputs, in any architecture
# What llama.cpp adds to a decoder, by the first part of the tensors' names.
_OTHER_HEADS = {"cls": "a reranker's or classifier's head", "dense_2": "an embedder's projection"}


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
    check_layout(layout)
    config = text_config(config)
    family, passed_over = identify(config, [c for c in architectures() if not c.stands_for])
    given, aliases = config.values, family.config_aliases
    renamed = {name: given[alias] for alias, name in aliases.items() if alias in given}
    config = Config(config.source, {**family.config_defaults, **given, **renamed})
    refuse_unimplemented(config, family.per_layer_settings, family.is_causal)
    if POOLED_BY in given:
        config.require(POOLED_BY, POOLINGS)
        if not family.can_embed:
            known = " and ".join(sorted(cls.name for cls in architectures() if cls.can_embed))
            cause = f"is an embedding model of the family {family.name}, which is not implemented"
            raise Error(cause, f"the known ones are {known}", file=config.source)
    with _refusing_nonsense(config.source, "check the config against the base model's"):
        native = family.from_config(config)
        has_window = "sliding_window" in family.config_defaults
        left_out = [passed_over]
        if not family.is_hybrid:
            left_out.append(check_cache(config, native.layers, native.context, has_window))
        native = replace(native, left_out=tuple(filter(None, left_out)))
        return (native.stock_form() if layout == "stock" else native).assembled()


def from_weights(weights: Weights) -> Architecture:
    refuse_adapter(weights)
    name = scalar(weights, "general.architecture", str)
    true_name = scalar(weights, TRUE_ARCHITECTURE, str)
    # Mixtral goes by Llama's name, and is told from it by its experts.
    has_experts = not is_same_value(weights.metadata.get(f"{name}.expert_count", 0), 0)
    for cls in sorted(architectures(), key=lambda cls: cls.has_experts != has_experts):
        if (cls.name, cls.stands_for) == (name, true_name):
            with _refusing_nonsense(
                weights.source, "convert the model again, or run it in llama.cpp"
            ):
                if _HADAMARD in weights.metadata:
                    raise ValueError(f"{_HADAMARD} is not implemented")
                if has_experts and not cls.has_experts:
                    raise ValueError(f"{name}.expert_count is not implemented")
                return cls.read_keys(cls.name, weights).assembled()
    known = ", ".join(sorted({cls.stands_for or cls.name for cls in architectures()}))
    cause = f"cannot run the architecture {true_name or name}"
    raise Error(cause, f"the known ones are {known}", file=weights.source)


def embedder_of(weights: Weights) -> Embedder | None:
    """None for a language model."""
    pooling = from_weights(weights).pooling
    return Embedder.read(pooling, weights) if pooling else None


def refuse_embedder(
    weights: Weights, what: str, way_out: str = "use `embed` for its vectors"
) -> None:
    """`what` needs logits."""
    if from_weights(weights).pooling:
        cause = f"is an embedding model, and {what} needs a language model"
        raise Error(cause, way_out, file=weights.source)


def warn_of_obstacle(source: object, obstacle: str) -> None:
    """`obstacle` is an architecture's `stock_obstacle`."""
    warn(f"{source}: the file will run in ggufsmith but not in llama.cpp: {obstacle}")


def trace(weights: Weights) -> Graph:
    """The forward pass over these weights, once they are known to fit the table."""
    architecture = from_weights(weights)
    if problems := list(misfits(architecture, weights)):
        way_out = "convert it again, or run it in llama.cpp"
        raise Error(listed(problems, separator="; "), way_out, file=weights.source)
    if assumed := [
        f"{k} = {v:g}" for k, v in architecture.assumed_keys(architecture.name, weights)
    ]:
        warn(
            f"{weights.source} is outdated and lacks keys; assuming {', '.join(assumed)}, "
            "as in the published models"
        )
    stored = _read(architecture, weights)
    tensors = architecture.settled(storage.as_run(stored))
    tracer = Tracer(tensors, storage.factors(stored), products_of(weights))
    with _refusing_nonsense(weights.source, "convert the model again"):
        tokens = Value(0)  # a stand-in: the embedding reads the batch
        graph = tracer.finish(architecture.parts().forward(tracer, tokens))
    if unused := sorted(tracer.unused_products):
        cause = f"the adapter has a LoRA of {listed(unused)}, which nothing multiplies by"
        raise Error(cause, "convert the adapter again", file=weights.source)
    return graph


def as_llama_cpp_reads(weights: Weights) -> Weights:
    """With the keys at which ggufsmith departs from the model just as llama.cpp does."""
    architecture, metadata = from_weights(weights), dict(weights.metadata)
    for departure in architecture.departures():
        metadata |= {f"{architecture.name}.{k}": value for k, value in departure.keys.items()}
    return replace(weights, metadata={k: x for k, x in metadata.items() if x is not None})


def unfused(weights: Weights) -> Weights:
    """Named and settled as converting gives them. A fused matrix's parts keep its type, and a
    matrix with a `.scale` becomes F32. What `trace` would refuse may come back as it is."""
    with suppress(Error, ValueError):
        architecture = from_weights(weights)
        rows = {row.name: row for row in architecture.table()}
        tensors = architecture.settled(storage.as_in_table(rows, _read(architecture, weights)))
        return replace(weights, tensors=dict(tensors))
    return weights


def misfits(architecture: Architecture, weights: Weights) -> Iterator[str]:
    for name, stored in weights.tensors.items():
        if not stored.type.holds_weights:
            yield f"{name} is stored as {stored.type}"
    rows = {row.name: row for row in architecture.table()}
    try:
        unclaimed = storage.as_in_table(rows, _read(architecture, weights))
    except ValueError as error:
        yield str(error)
        return
    embedding = unclaimed.get("token_embd.weight")
    vocabulary = embedding.shape[0] if embedding else 0
    tokens = weights.metadata.get("tokenizer.ggml.tokens")
    if embedding and (not vocabulary or (isinstance(tokens, list) and len(tokens) > vocabulary)):
        yield f"token_embd.weight has {vocabulary} rows, too few for the vocabulary"
    for row in rows.values():
        if tensor := unclaimed.pop(row.name, None):
            if mismatch := row.mismatch(tensor, vocabulary):
                yield f"{row.name} {mismatch}"
        elif row.when is None:
            yield f"{row.name} is missing"
    for name in unclaimed:
        head = _OTHER_HEADS.get(name.partition(".")[0])
        what = f"{head}, which is not implemented" if head else f"no part of {architecture.name}"
        yield f"{name} is {what}"


def _read(architecture: Architecture, weights: Weights) -> dict[str, Tensor]:
    return {name: t for name, t in weights.tensors.items() if not architecture.passes_over(name)}


@contextmanager
def _refusing_nonsense(source: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError) as error:
        raise Error(f"unusable hyperparameters: {error}", way_out, file=source) from error
