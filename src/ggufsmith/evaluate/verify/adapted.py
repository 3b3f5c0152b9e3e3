"""Has PEFT apply an adapter, and holds our merge of it to that, module by module."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from ggufsmith.checkpoint.adapter.saved import Adapter
from ggufsmith.checkpoint.names import bare
from ggufsmith.evaluate.verify.streaming import StreamedModel, as_torch, takes_ids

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
    if not settings.get("target_parameters"):
        settings["target_modules"] = settings.get("target_modules") or list(adapter.parts)
    tensors = dict(adapter.whole)
    for module, parts in adapter.parts.items():
        for part, tensor in parts.items():
            tensors[f"{module}.{part}" + ".weight" * (part in ("lora_A", "lora_B"))] = tensor

    modules = {bare(name): name for name, _ in model.named_modules()}

    def expected_name(name: str) -> str:
        module, rest = bare(name), ""
        while module and module not in modules:
            module, dot, last = module.rpartition(".")
            rest = dot + last + rest
        return f"base_model.model.{modules.get(module, '')}{rest}"

    wrapped = peft.PeftModel(model, peft.LoraConfig(**settings)).eval()
    state = {expected_name(name): as_torch(tensor) for name, tensor in tensors.items()}
    peft.set_peft_model_state_dict(wrapped, state)


def departures(theirs: StreamedModel, ours: StreamedModel) -> Iterator[tuple[str, float]]:
    """Each module's largest difference, as a share of its largest output."""
    generator = torch.Generator().manual_seed(0)
    for name in ours.names:
        plain, wrapped = (streamed.model.get_submodule(name) for streamed in (ours, theirs))
        for x in _inputs(plain, ours.model.config.hidden_size, generator):
            with torch.no_grad():
                wanted, found = (_first(module(*x)) for module in (wrapped, plain))
                yield name, float((found - wanted).abs().max() / (wanted.abs().max() + 1e-30))


def _first(result: Any) -> Any:
    """A router gives its choices too."""
    return next(x for x in result if x.is_floating_point()) if isinstance(result, tuple) else result


def _inputs(module: Any, model_width: int, generator: Any) -> list[tuple[Any, ...]]:
    """The arguments of each call. OPT's positions, and the vectors of a module that has other
    modules for its matrices, are left to the layers."""
    if isinstance(module, torch.nn.Embedding):
        pieces = torch.arange(module.num_embeddings)[None].split(_IDS_AT_ONCE, 1)
        return [(ids,) for ids in pieces if takes_ids(module)]
    if hasattr(module, "gate_up_proj"):  # one token for each expert
        count = module.num_experts
        x = torch.randn((count, model_width), generator=generator)
        return [(x, torch.arange(count)[:, None], torch.ones(count, 1))]
    if not hasattr(module, "weight"):
        return []
    if isinstance(module, torch.nn.Conv1d):
        return [(torch.randn((module.in_channels, _PROBES), generator=generator),)]
    width = module.weight.shape[0 if isinstance(module, Conv1D) else -1]
    count = 1 + ("gate" in inspect.signature(type(module).forward).parameters)  # a gated norm
    return [tuple(torch.randn((_PROBES, width), generator=generator) for _ in range(count))]
