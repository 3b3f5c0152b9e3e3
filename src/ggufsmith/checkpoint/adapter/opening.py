"""Opens what `--lora` names, a PEFT adapter or an adapter GGUF, for a base that is `Weights`."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufsmith import arch
from ggufsmith.arch.adapted import refuse_adapter
from ggufsmith.arch.base import Architecture
from ggufsmith.arch.config import Config
from ggufsmith.arch.storage import FUSED_MATRICES
from ggufsmith.checkpoint.adapter.changes import EMBEDDING, OTHER_BASE, OUTPUT, Changes, Shapes
from ggufsmith.checkpoint.adapter.finding import base_at_hand
from ggufsmith.checkpoint.adapter.gguf_file import read_changes
from ggufsmith.checkpoint.adapter.low_rank import needs_merging, peft_changes
from ggufsmith.checkpoint.adapter.saved import read_adapter
from ggufsmith.checkpoint.folder import open_settings
from ggufsmith.checkpoint.gguf_files import find_gguf
from ggufsmith.checkpoint.hub import locate_adapter
from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.checkpoint.provenance import provenance
from ggufsmith.checkpoint.runs import folder_name
from ggufsmith.checkpoint.tokenizer.schemas import read_settings
from ggufsmith.checkpoint.tokenizer.source import read_chat_templates
from ggufsmith.container import Weights, read_gguf, scalar, whole_path
from ggufsmith.errors import Error, notices, warn
from ggufsmith.files import StrPath, read_json
from ggufsmith.text.keys import CHAT_TEMPLATE


def locate_lora(lora: StrPath) -> Path:
    """An adapter GGUF, or a PEFT adapter's folder."""
    if not os.fspath(lora):
        raise Error("the adapter's name is empty", "name one, or leave out --lora")
    path = find_gguf(lora)
    if path and path.suffix in (".safetensors", ".bin", ".json"):
        raise Error("is one file of an adapter", f"name its folder, {path.parent}", file=lora)
    return path or locate_adapter(lora)


def open_changes(base: Weights, lora: StrPath) -> Changes:
    """They fit the tensors of `arch.unfused(base)`."""
    refuse_adapter(base)
    shapes = {name: tensor.shape for name, tensor in arch.unfused(base).tensors.items()}
    if EMBEDDING in shapes and not _is_embedder(base):
        shapes.setdefault(OUTPUT, shapes[EMBEDDING])
    if not (path := locate_lora(lora)).is_dir():
        file = read_gguf(path)
        changes = _cut_apart(read_changes(file, whole_path(path).stem), shapes)
        _check_architecture(file, base)
        changes.check(shapes, base.source)
        keys = file.metadata
    else:
        changes, keys = _of_peft(base, path, shapes), provenance(path)
    return replace(changes, has_head=OUTPUT in shapes, keys=keys)


def own_template(folder: Path) -> str | None:
    with notices():
        settings = read_settings(folder / "tokenizer_config.json")
        return read_chat_templates(folder, settings).get("default")


def warn_of_own_template(folder: Path, base_template: str | None) -> None:
    own = own_template(folder)
    if own and own.split() != (base_template or "").split():
        warn(
            f"{folder}: its chat template is not the base's, and goes unused; a model has it "
            f"after `ggufsmith convert BASE --lora {folder}`"
        )


def _is_embedder(base: Weights) -> bool:
    with suppress(Error):  # any architecture can be quantized
        return bool(arch.from_weights(base).pooling)
    return False


def _check_architecture(file: Weights, base: Weights) -> None:
    own, theirs = (scalar(each, "general.architecture", str) for each in (file, base))
    if own == theirs:
        return
    way_out = OTHER_BASE
    with suppress(Error):
        architecture = arch.from_weights(base)
        if own in architecture.same_matrices_as:
            return
        if own in (architecture.stands_for, architecture.stock_form().name):
            way_out = "give the PEFT adapter instead, or convert both with the same --layout"
    cause = f"is an adapter for the architecture {own!s:.40}, and {base.source} has {theirs!s:.40}"
    raise Error(cause, way_out, file=file.source)


def _cut_apart(changes: Changes, shapes: Shapes) -> Changes:
    """Those that were made for a file with fused matrices."""
    products = dict(changes.products)
    for stem, stems in FUSED_MATRICES.items():
        for name in [name for name in products if name.endswith(f".{stem}.weight")]:
            parts = [name.replace(f".{stem}.", f".{part}.") for part in stems]
            if name in shapes or not all(p in shapes and p not in products for p in parts):
                continue
            *tops, rows = np.cumsum([0, *(shapes[part][0] for part in parts)]).tolist()
            if products[name].shape[:-1] == (rows,):
                whole = products.pop(name)
                for part, top in zip(parts, tops, strict=True):
                    products[part] = whole.row_range(top, shapes[part][0])
    return replace(changes, products=products)


def _of_peft(base: Weights, folder: Path, shapes: Shapes) -> Changes:
    adapter, name = read_adapter(folder), folder_name(folder)
    arch.trace(base)  # which refuses a base that does not fit its table
    architecture = replace(arch.from_weights(base), tied=OUTPUT not in base.tensors)
    _check_family(architecture, folder, base.source)
    _check_rotation(architecture, folder)
    changes = peft_changes(adapter, name, architecture, shapes, base.source)
    changed = (*changes.products, *changes.wholes)
    unknown = [
        field
        for field, ending in architecture.folded.items()
        if any(ending in name for name in changed)
    ]
    if adapter.settings.switch("ensure_weight_tying") and not architecture.tied:
        unknown.append("tied")  # some families' files have a copy of a tied head
    if unknown and (saved := _as_saved(base, folder, architecture)):
        architecture = replace(architecture, **{field: getattr(saved, field) for field in unknown})
        with notices():  # they were given above
            changes = peft_changes(adapter, name, architecture, shapes, base.source)
    elif unknown:
        what = "whether its head is tied" if unknown == ["tied"] else "its scale of attention"
        warn(
            f"{folder}: cannot open its base's config.json, and {base.source} does not record "
            f"{what}; taking that to be as in most published models"
        )
    warn_of_own_template(folder, scalar(base, CHAT_TEMPLATE, str))
    return changes


def _as_saved(base: Weights, adapter: Path, like: Architecture) -> Architecture | None:
    """From the checkpoint that was named as the model, or else from the adapter's own base."""
    named = model_name(base.source)
    for source in [*([named.place] if named else []), adapter]:
        with suppress(Error), notices():
            saved = arch.from_config(open_settings(source).config, "native")
            has_size = (saved.layers, saved.width) == (like.layers, like.width)
            if has_size and isinstance(like, type(saved)):
                return saved
    return None


def _check_family(architecture: Architecture, folder: Path, base: str) -> None:
    """Many families have the same modules, and some have the same shapes too."""
    own = None
    with suppress(Error), notices():
        if found := base_at_hand(folder):
            own = arch.from_config(open_settings(found).config, "native")
    if own and architecture.name not in (own.name, own.stock_form().name):
        raise Error(
            f"was trained on a model of the architecture {own.name}, and {base} has "
            f"{architecture.stands_for or architecture.name}",
            f"{OTHER_BASE}, or correct its base_model_name_or_path",
            file=folder,
        )


def _check_rotation(architecture: Architecture, folder: Path) -> None:
    """A trainer that lengthens the context saves a config.json with the adapter."""
    if not (path := folder / "config.json").exists():
        return
    own = arch.from_config(Config(str(path), read_json(path)), "native")
    theirs, ours = (each.write_keys("") for each in (architecture, own))
    for key in ("rope.freq_base", "rope.scaling.factor"):
        if not np.isclose(theirs.get(f".{key}", 1), ours.get(f".{key}", 1)):
            raise needs_merging(folder, f"its config.json has another {key} than the base")
