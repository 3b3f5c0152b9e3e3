"""The names that training and saving give to one and the same tensor."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ggufsmith.arch.base import Architecture
from ggufsmith.checkpoint.elements import same_values
from ggufsmith.container import Tensor
from ggufsmith.errors import Error, listed, warn
from ggufsmith.quantities import human_bytes

HEAD = "lm_head.weight"

# Of DataParallel, torch.compile, FSDP, activation checkpointing, PEFT and TRL.
_TRAINING_WRAPPERS = re.compile(
    r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
    r"|_forward_module|base_model\.model|pretrained_model)\."
)
# Saving a model without its head leaves these out.
_BODY = re.compile(r"^(?:(?:model|transformer|gpt_neox|language_model|bert)\.)+")
# What checkpoints, or older versions of transformers, call a part; and its name in the tables.
_RENAMED = {
    "embed_out": "lm_head",
    "block_sparse_moe": "mlp",
    "router.layer": "router",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_OLD_NAME = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, _RENAMED))})(?![^.])")
_OTHER_SENSES = (  # of a multimodal wrapper
    *("vision_tower", "multi_modal_projector", "visual", "embed_vision", "vision_embedder"),
    *("audio_tower", "embed_audio"),
)
_BUFFERS = (".position_ids", ".cos_cached", ".sin_cached", "._extra_state")


def bare(name: str) -> str:
    """What a tensor's name is compared by."""
    return _OLD_NAME.sub(lambda old: _RENAMED[old[0]], _BODY.sub("", name))


def by_bare_name(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {bare(name): tensor for name, tensor in tensors.items()}


def embedding_of(architecture: Architecture) -> tuple[str, bool]:
    """Its name in the checkpoint, and whether it serves as the head too."""
    rows = architecture.written_rows()
    head = rows.get("output.weight")
    is_tied = not (architecture.pooling or (head and HEAD in head.sources))
    return rows["token_embd.weight"].sources[0], is_tied


def unwrapped(tensors: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """Without what training added or images need. No two new names are the same when bare."""
    kept: dict[str, Tensor] = {}
    saved_as: dict[str, str] = {}
    for saved_name, tensor in tensors.items():
        name = _TRAINING_WRAPPERS.sub("", saved_name)
        if name.endswith(_BUFFERS):
            continue
        earlier = saved_as.setdefault(bare(name), saved_name)
        if earlier == saved_name:
            kept[name] = replace(tensor, name=name)
        elif not same_values(tensors[earlier], tensor):
            cause = f"{earlier} and {saved_name} are two different versions of one tensor"
            raise Error(cause, "save the model again, into an empty folder", file=source)
    if value_head := [name for name in kept if name.startswith("v_head.")]:
        warn(f"{source}: leaving out {listed(value_head)}, which only training uses")
    if drafts := [name for name in kept if bare(name).startswith("mtp.")]:
        warn(f"{source}: leaving out its mtp layers, which only draft tokens ahead")
    senses = {
        name: part for name in kept if (part := bare(name).partition(".")[0]) in _OTHER_SENSES
    }
    if senses:
        size = sum(kept[name].nbytes for name in senses)
        warn(
            f"{source}: leaving out its {' and '.join(dict.fromkeys(senses.values()))} "
            f"({human_bytes(size)}), so the model takes text and no images"
        )
    left_out = {*value_head, *drafts, *senses}
    return {name: tensor for name, tensor in kept.items() if name not in left_out}
