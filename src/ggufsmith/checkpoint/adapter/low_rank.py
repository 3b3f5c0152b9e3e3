"""Takes a PEFT adapter through its architecture's table, without the base's weights.

A row's transform reorders or scales one side of a matrix, and so that side's factor.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ggufsmith.arch.adapted import in_one_rank, padded, zeros
from ggufsmith.arch.base import Architecture
from ggufsmith.arch.table import VOCABULARY, Row
from ggufsmith.arch.transforms import joined, transposed
from ggufsmith.checkpoint.adapter.changes import EMBEDDING, OTHER_BASE, OUTPUT, Changes, Shapes
from ggufsmith.checkpoint.adapter.matrices import scaled
from ggufsmith.checkpoint.adapter.merge import CONV1D, Factors, Merge, applied
from ggufsmith.checkpoint.adapter.saved import TOKEN_ROWS, Adapter
from ggufsmith.checkpoint.names import HEAD, bare, embedding_of
from ggufsmith.container import F32, Bytes, Tensor
from ggufsmith.errors import Error, listed
from ggufsmith.graph import LowRank
from ggufsmith.quant.codec import floats


def needs_merging(adapter: object, what: str) -> Error:
    way_out = f"merge it into the checkpoint: ggufsmith convert BASE --lora {adapter}"
    return Error(what, way_out, file=adapter)


def peft_changes(
    adapter: Adapter, name: str, architecture: Architecture, shapes: Shapes, base: str
) -> Changes:
    """`shapes` are those of the tensors of `base`, as a GGUF file has them, and of its head."""
    _refuse_other_forms(adapter)
    folder, tied = adapter.settings.folder, embedding_of(architecture)[1]
    rows = {row.name: row for row in architecture.table() if row.name in shapes}
    outline = _outline(rows, shapes, adapter, architecture)
    if tied:
        outline.pop(HEAD, None)
        rows[OUTPUT] = replace(rows[OUTPUT], source=(HEAD, *rows[OUTPUT].sources[1:]))
    merge = applied(outline, adapter, architecture, list(rows.values()))
    products, wholes = {}, {}
    for row in rows.values():
        try:
            if whole := _whole(row, merge):
                wholes[row.name] = replace(whole, name=row.name)
            if product := _product(row, merge):
                products[row.name] = LowRank(*(replace(t, name=row.name) for t in product))
        except ValueError as error:
            cause = f"does not fit {base}: its {row.sources[0]} {error}"
            raise Error(cause, OTHER_BASE, file=folder) from error
    tokens = shapes[EMBEDDING][0]
    for end in (wholes.get(EMBEDDING), wholes.get(OUTPUT)):
        if end and end.rows != tokens and end.width == shapes[EMBEDDING][-1]:
            what = f"has a vocabulary of {end.rows:,} tokens, and {base} has {tokens:,}"
            raise needs_merging(folder, what)
    changes = Changes(str(folder), name, products, wholes)
    changes.check(shapes, base)
    return changes


def _refuse_other_forms(adapter: Adapter) -> None:
    parts = [part for module in adapter.parts.values() for part in module.items()]
    found = {
        "use_dora": adapter.settings.switch("use_dora"),
        "trainable_token_indices": any(name == TOKEN_ROWS for name, _ in parts),
        "lora_bias": any(name == "lora_B.bias" and floats(t).any() for name, t in parts),
    }
    if used := [setting for setting, is_used in found.items() if is_used]:
        what = f"with {listed(used)}, it is more than a low-rank product beside each matrix"
        raise needs_merging(adapter.settings.folder, what)


def _unread(start: int, stop: int) -> Bytes:
    raise NotImplementedError("an outline has no weights")


def _outline(
    rows: Mapping[str, Row], shapes: Shapes, adapter: Adapter, architecture: Architecture
) -> dict[str, Tensor]:
    """Stand-ins for the checkpoint's tensors. A matrix with a LoRA takes its shape from that, and
    is held to the base's once it has been transformed."""
    claimed = {}
    for module, parts in adapter.parts.items():
        down = parts.get("lora_A") or parts.get("lora_embedding_A")
        up = parts.get("lora_B") or parts.get("lora_embedding_B")
        if down and up:
            flipped = "lora_embedding_A" in parts or module.endswith(CONV1D)
            claimed[bare(f"{module}.weight")] = (up.rows, down.width)[:: -1 if flipped else 1]

    def saved_shape(row: Row, source: str) -> tuple[int, ...]:
        shape = shapes[row.name]
        if len(shape) == 3:
            matrix = shape[1] * (1 + source.endswith("gate_up_proj")), shape[2]
            has_bias = row.name.replace(".weight", ".bias") in rows  # as gpt-oss, which is flipped
            return shape[0], *matrix[:: -1 if has_bias else 1]
        if source.endswith("conv1d.weight"):
            return shape[0], 1, *shape[1:]
        return claimed.get(bare(source), shape)

    unread = filter(architecture.passes_over, claimed)  # such as BERT's pooler
    outline = {name: Tensor(name, claimed[name], F32, _unread) for name in unread}
    for row in rows.values():
        for source in row.sources:
            outline.setdefault(source, Tensor(source, saved_shape(row, source), F32, _unread))
    return outline


def _whole(row: Row, merge: Merge) -> Tensor | None:
    sources = [merge.unfactored.get(bare(source)) for source in row.sources]
    own = [source for source in sources if source and source.read is not _unread]
    if not own:
        return None
    if len(own) < len(sources):
        what = f"replaces only a part of what a GGUF file holds as {row.name}"
        raise needs_merging(merge.settings.folder, what)
    return row.transform(*own) if row.transform else own[0]


def _product(row: Row, merge: Merge) -> LowRank | None:
    found = [merge.factors.get(bare(source)) for source in row.sources]
    if not any(found):
        return _of_single_experts(row, merge) if len(row.shape) == 3 else None
    if len(found) > 1 and VOCABULARY in row.shape:
        what = f"changes a matrix that a GGUF file holds only multiplied into {row.name}"
        raise needs_merging(merge.settings.folder, what)
    if (only := found[0]) is None or len(found) > 1:
        assert row.transform
        outputs = row.shape[0] // len(found)
        down, ups = in_one_rank([_plain(each) if each else outputs for each in found])
        return LowRank(down, row.transform(*ups))
    down, up = _plain(only)
    if not row.transform:
        return LowRank(down, up)
    if row.transforms_inputs:
        return LowRank(row.transform(down), up)
    up = row.transform(transposed(up) if only.flipped and not only.of_table else up)
    return LowRank(down, replace(up, shape=(1, up.width)) if len(up.shape) == 1 else up)


def _plain(factors: Factors) -> LowRank:
    """For a matrix of [outputs, inputs], a stack of those, or a table."""
    if factors.of_table:  # whose rows are looked up at every step
        down, up = (
            Tensor.of(t.name, np.ascontiguousarray(floats(t).T)) for t in (factors.up, factors.down)
        )
        return LowRank(down, scaled(up, factors.scale))
    down, up = scaled(factors.down, 1), scaled(factors.up, factors.scale)
    if count := factors.experts:  # in PEFT's `up`, their columns take turns
        rank, turns = down.rows // count, up

        def own(index: int) -> Tensor:
            return Tensor.computed(
                turns.name, (turns.rows, rank), lambda a, b: floats(turns, a, b)[:, index::count]
            )

        down = replace(down, shape=(count, rank, down.width))
        up = joined(list(map(own, range(count))), count)
    return LowRank(down, up)


def _of_single_experts(row: Row, merge: Merge) -> LowRank | None:
    """Transformers 4 gave each expert a LoRA of its own. Their stack has the largest rank."""
    count, outputs, inputs = row.shape
    layer, part = bare(row.sources[0]).rpartition(".")[0], row.name.split("_")[1]
    found = [merge.factors.get(f"{layer}.{i}.{part}_proj.weight") for i in range(count)]
    if not any(found):
        return None
    nothing = LowRank(zeros(1, inputs), zeros(outputs, 1))
    own = [_plain(each) if each else nothing for each in found]
    rank = max(each.rank for each in own)
    downs = [t for each in own for t in (each.down, zeros(rank - each.rank, inputs)) if t.rows]
    ups = [padded(each.up, 0, rank) for each in own]
    return LowRank(joined(downs, count), joined(ups, count))
