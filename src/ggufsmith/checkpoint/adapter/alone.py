"""A PEFT adapter seen as the `Weights` of an adapter GGUF. Of its base, only the config is needed.

Whatever llama.cpp would refuse, or load and then pass over, is refused here.
"""

from dataclasses import replace
from pathlib import Path

from ggufsmith import arch
from ggufsmith.arch.base import Architecture
from ggufsmith.checkpoint.adapter.changes import EMBEDDING, OUTPUT, Changes
from ggufsmith.checkpoint.adapter.gguf_file import adapter_keys, adapter_tensors
from ggufsmith.checkpoint.adapter.low_rank import needs_merging, peft_changes
from ggufsmith.checkpoint.adapter.opening import own_template, warn_of_own_template
from ggufsmith.checkpoint.adapter.saved import read_adapter
from ggufsmith.checkpoint.elements import same_values
from ggufsmith.checkpoint.folder import Checkpoint, open_checkpoint, open_settings
from ggufsmith.checkpoint.general import general_keys
from ggufsmith.checkpoint.gguf_files import find_gguf
from ggufsmith.checkpoint.hub import has_weights
from ggufsmith.checkpoint.view import expected_tensors, map_tensors
from ggufsmith.container import Weights
from ggufsmith.errors import Error, listed, notices, warn
from ggufsmith.files import StrPath, name_as_text

# llama.cpp loads a LoRA of these, and its graph never uses it.
_PASSED_OVER = ("position_embd", "token_types", "per_layer_token_embd", "per_layer_model_proj")


def open_alone(
    source: StrPath, revision: str | None, layout: str, lora: StrPath | None, name: str | None
) -> tuple[Weights, str]:
    """With its name."""
    if lora is not None and find_gguf(lora):
        raise Error("is a GGUF file already", "give a PEFT adapter", file=lora)
    with notices() as messages:
        checkpoint = replace(open_settings(source, revision, lora), given_name=name)
    if (folder := checkpoint.adapter) is None:
        way_out = "name an adapter, add --lora ADAPTER, or leave out --adapter-only"
        raise Error("is a whole model, and no adapter", way_out, file=source)
    _refuse_own_config(checkpoint, folder)
    for message in messages:
        if not message.startswith(str(folder / "config.json")):  # which says that it is used
            warn(message)
    architecture, adapter = arch.from_config(checkpoint.config, layout), read_adapter(folder)
    shapes = {name: t.shape for name, t in expected_tensors(architecture, checkpoint).items()}
    is_tied = OUTPUT not in shapes and not architecture.pooling
    with_head = shapes | ({OUTPUT: shapes[EMBEDDING]} if is_tied else {})
    changes = peft_changes(adapter, checkpoint.name, architecture, with_head, "its base")
    _refuse_products(changes, is_tied)
    _refuse_wholes(changes, checkpoint, architecture)
    if not changes.products:
        raise needs_merging(folder, "it holds no LoRA")
    if layout == "stock" and (obstacle := architecture.stock_obstacle(shapes)):
        arch.warn_of_obstacle(folder, obstacle)
    warn_of_own_template(folder, own_template(checkpoint.folder))
    alpha = max(0.0, adapter.settings.get("lora_alpha", float))
    tensors = adapter_tensors(changes.products, alpha)
    with notices():  # about the name's effect on a tokenizer, which this file has none of
        metadata = general_keys(checkpoint, tensors, []) | adapter_keys(architecture.name, alpha)
    metadata["general.name"] = name_as_text(checkpoint.name)
    return Weights(str(folder), metadata, tensors), checkpoint.name


def _refuse_own_config(checkpoint: Checkpoint, folder: Path) -> None:
    if Path(checkpoint.config.source).parent != folder:
        return
    with notices():
        configs = open_settings(checkpoint.folder).config, checkpoint.config
    base, own = (arch.from_config(config, "native") for config in configs)
    if replace(own, context=base.context) != base:
        what = "its config.json differs from the base's, and an adapter GGUF holds no settings"
        raise needs_merging(folder, what)


def _refuse_products(changes: Changes, is_tied: bool) -> None:
    if unused := [name for name in changes.products if name.partition(".")[0] in _PASSED_OVER]:
        raise needs_merging(changes.source, f"llama.cpp would ignore its LoRA of {listed(unused)}")
    if is_tied and (ends := [name for name in (EMBEDDING, OUTPUT) if name in changes.products]):
        what = f"has a LoRA of {listed(ends)}, which llama.cpp cannot apply where the head is tied"
        raise needs_merging(changes.source, what)


def _refuse_wholes(changes: Changes, checkpoint: Checkpoint, architecture: Architecture) -> None:
    """PEFT saves an embedding or a head that has a LoRA, though that stayed frozen."""
    different = list(changes.wholes)
    if different and has_weights(checkpoint.folder):
        with notices():
            base = map_tensors(architecture, open_checkpoint(checkpoint.folder))
        different = [
            name
            for name, whole in changes.wholes.items()
            if not same_values(whole, base.get(name, base[EMBEDDING]))
        ]
    elif frozen := [n for n in (EMBEDDING, OUTPUT) if n in different and n in changes.products]:
        different = [name for name in different if name not in frozen]
        warn(f"{changes.source}: leaving out its copy of {listed(frozen)}, taken to be the base's")
    if different:
        what = f"holds {listed(different, 2)} whole, as modules_to_save or bias makes it"
        raise needs_merging(changes.source, f"{what}, and an adapter GGUF has no place for that")
