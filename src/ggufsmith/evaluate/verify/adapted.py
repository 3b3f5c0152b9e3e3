"""Has PEFT apply an adapter, and holds our merge of it to that, module by module."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from ggufsmith.checkpoint.adapter.saved import Adapter
from ggufsmith.checkpoint.names import HEAD, bare
from ggufsmith.evaluate.verify.streaming import StreamedModel, as_torch

_PROBES = 4  # random inputs of a module: a weight that is wrong anywhere shows in each
_IDS_AT_ONCE = 8192
# PEFT would import the module that megatron_core names. A start would only be overwritten.
_LEFT_OUT = {"megatron_core", "megatron_config", "init_lora_weights", "runtime_config"}


def apply_adapter(streamed: StreamedModel, adapter: Adapter) -> None:
    """PEFT wraps the modules in place. It gets the saved tensors under its own names."""
    model = streamed.model
    streamed.make_room_for({*adapter.overwrites, *adapter.copies})
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)} - _LEFT_OUT
    settings = {k: copy.deepcopy(v) for k, v in adapter.settings.values.items() if k in known}
    settings["target_modules"] = settings.get("target_modules") or list(adapter.parts)
    tensors = dict(adapter.whole)
    for module, parts in adapter.parts.items():
        for part, tensor in parts.items():
            tensors[f"{module}.{part}" + ".weight" * (part in ("lora_A", "lora_B"))] = tensor

    def expected_name(name: str) -> str:
        in_body = not name.startswith(HEAD.removesuffix("weight"))
        return f"base_model.model.{f'{model.base_model_prefix}.' * in_body}{bare(name)}"

    wrapped = peft.PeftModel(model, peft.LoraConfig(**settings)).eval()
    state = {expected_name(name): as_torch(tensor) for name, tensor in tensors.items()}
    peft.set_peft_model_state_dict(wrapped, state)


def departures(theirs: StreamedModel, ours: StreamedModel) -> Iterator[tuple[str, float]]:
    """Each module's largest difference, as a share of its largest output."""
    generator = torch.Generator().manual_seed(0)
    for name in ours.names:
        plain, wrapped = (streamed.model.get_submodule(name) for streamed in (ours, theirs))
        for x in _inputs(plain, generator):
            with torch.no_grad():
                wanted = wrapped(x)
                yield name, float((plain(x) - wanted).abs().max() / (wanted.abs().max() + 1e-30))


def _inputs(module: Any, generator: Any) -> list[Any]:
    if isinstance(module, torch.nn.Embedding):
        takes_ids = not hasattr(module, "offset")  # OPT's positions are left to the layers' check
        return list(torch.arange(module.num_embeddings)[None].split(_IDS_AT_ONCE, 1)) * takes_ids
    width = module.weight.shape[0 if isinstance(module, Conv1D) else -1]
    return [torch.randn((1, _PROBES, width), generator=generator)]
