"""Gives a model's `Weights` an adapter: beside them, to run, or merged, to write."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ggufsmith import arch
from ggufsmith.arch.adapted import Adapted, in_one_rank
from ggufsmith.arch.storage import FUSED_MATRICES
from ggufsmith.arch.transforms import joined
from ggufsmith.checkpoint.adapter.changes import EMBEDDING, OUTPUT, Changes
from ggufsmith.checkpoint.adapter.matrices import plus_low_rank
from ggufsmith.checkpoint.adapter.opening import open_changes
from ggufsmith.checkpoint.elements import same_values
from ggufsmith.container import Tensor, Weights
from ggufsmith.errors import Error, held_notices, warn
from ggufsmith.files import StrPath
from ggufsmith.graph import LowRank


def adapted(base: Weights, lora: StrPath | None) -> Weights:
    """The base's matrices stay as they are, and the graph adds each product in float32."""
    if lora is None:
        return base
    with held_notices():
        changes = open_changes(base, lora)
    tensors = _tied_if_alike(base, _replaced(base, changes))
    products = _fused(changes.products, tensors, arch.unfused(base).tensors)
    return Adapted(base.source, base.metadata, tensors, products)


def merged_tensors(base: Weights, changes: Changes) -> dict[str, Tensor]:
    """A matrix with a product becomes F32."""
    base = arch.unfused(base)
    tensors = _replaced(base, changes)
    for name, product in changes.products.items():
        _refuse_scaled(name, base)
        tensors[name] = plus_low_rank(tensors[name], product)
    tensors = _tied_if_alike(base, tensors)
    if OUTPUT in tensors.keys() - base.tensors.keys():
        warn(
            f"{changes.source}: changes the tied head and embedding in different ways; keeping "
            "both, as they run in transformers"
        )
    return tensors


def _replaced(base: Weights, changes: Changes) -> dict[str, Tensor]:
    """With a head of its own, where the adapter changes either of a tied pair."""
    tensors, changed = dict(base.tensors), {*changes.wholes, *changes.products}
    if changed & {EMBEDDING, OUTPUT} and OUTPUT not in tensors and changes.has_head:
        tensors[OUTPUT] = replace(tensors[EMBEDDING], name=OUTPUT)
    for name, whole in changes.wholes.items():
        if name not in tensors:
            way_out = "use a file that `ggufsmith convert` wrote"
            raise Error(f"holds {name} fused with others", way_out, file=base.source)
        _refuse_scaled(name, base)
        tensors[name] = replace(whole, shape=tensors[name].shape)
    return tensors


def _tied_if_alike(base: Weights, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    is_new = OUTPUT in tensors and OUTPUT not in base.tensors
    if is_new and same_values(tensors[EMBEDDING], tensors[OUTPUT]):
        del tensors[OUTPUT]
    return tensors


def _refuse_scaled(name: str, base: Weights) -> None:
    scale = base.tensors.get(name.removesuffix(".weight") + ".scale")
    if scale and not _is_in_table(scale, base):
        way_out = "use a file that `ggufsmith convert` wrote"
        raise Error(f"has a {scale.name}, which the adapter lacks", way_out, file=base.source)


def _is_in_table(scale: Tensor, base: Weights) -> bool:
    """Then it is part of the model, as Gemma 4's are, and not of the way in which it is stored."""
    with suppress(Error):
        return any(row.name == scale.name for row in arch.from_weights(base).table())
    return False


def _fused(
    products: Mapping[str, LowRank], stored: Mapping[str, Tensor], apart: Mapping[str, Tensor]
) -> dict[str, LowRank]:
    """As the file holds their matrices."""
    fused = dict(products)
    for stem, stems in FUSED_MATRICES.items():
        for name in stored.keys() - apart.keys():
            parts = [name.replace(f".{stem}.", f".{part}.") for part in stems]
            if name.endswith(f".{stem}.weight") and fused.keys() & parts:
                down, ups = in_one_rank([fused.pop(part, apart[part].rows) for part in parts])
                fused[name] = LowRank(down, joined(ups))
    return fused
