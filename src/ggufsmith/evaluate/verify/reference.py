"""Runs transformers on a checkpoint, holding no more than one module's weights at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ggufsmith import arch
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.names import bare, by_bare_name
from ggufsmith.container import Floats, Tensor
from ggufsmith.evaluate.verify.blame import blaming
from ggufsmith.evaluate.verify.models import build_model
from ggufsmith.quant.codec import floats


def run_reference(
    checkpoint: Checkpoint,
    ids: Sequence[int],
    logit_rows: Sequence[int],
    on_hidden: Callable[[Floats], None],
) -> Floats:
    """The logits of some positions.

    `on_hidden` gets the first layer's input and then each layer's output, [len(ids), width].
    """
    model_type = arch.from_config(checkpoint.config, "native").model_types[0]
    with blaming(checkpoint, "model"):
        with _without_storage():
            model = build_model(checkpoint.config.values, model_type)
        _stream_weights(model, checkpoint, ids)

    def report(hidden: Any) -> None:
        on_hidden((hidden[0] if isinstance(hidden, tuple) else hidden)[0].numpy().copy())

    layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    layers[0].register_forward_pre_hook(lambda _, inputs: report(inputs))
    for layer in layers:
        layer.register_forward_hook(lambda _, inputs, output: report(output))
    head = model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, list(logit_rows)])
    with torch.no_grad():
        logits: Floats = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    return logits


@contextmanager
def _without_storage() -> Iterator[None]:
    """Parameters get no memory, while buffers such as rotary frequencies are computed as usual."""

    def empty(module: Any, name: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(empty):
        yield


def _stream_weights(model: Any, checkpoint: Checkpoint, ids: Sequence[int]) -> None:
    held = by_bare_name(checkpoint.tensors)
    sources = {}  # by parameter, so that transformers decides what is tied
    for name, parameter in model.named_parameters():
        tensor = sources[parameter] = held[bare(name)]
        if tensor.shape != parameter.shape:
            raise ValueError(f"{name} has the shape {tensor.shape}, not {tuple(parameter.shape)}")
    for module in model.modules():
        own = {name: sources[p] for name, p in module.named_parameters(recurse=False)}
        if module is model.get_input_embeddings():
            rows = np.concatenate([floats(own["weight"], id, id + 1) for id in ids])
            module.weight, module.padding_idx = torch.nn.Parameter(torch.tensor(rows)), None
            module.register_forward_pre_hook(lambda *_: torch.arange(len(ids))[None])
        elif type(module) is torch.nn.Linear:
            module.forward = partial(_linear, **own)
        elif own:
            module.forward = partial(_with_weights, module, module.forward, own)


def _linear(x: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    """A block of rows at a time: a head can be larger than all the rest of a layer."""
    out = torch.empty((*x.shape[:-1], weight.rows))
    for start, stop in weight.row_blocks(1 << 22):
        out[..., start:stop] = x @ torch.tensor(floats(weight, start, stop)).T
    return out if bias is None else out + torch.tensor(floats(bias)[0])


def _with_weights(
    module: Any, forward: Callable[..., Any], own: dict[str, Tensor], *inputs: Any, **named: Any
) -> Any:
    for name, tensor in own.items():
        values = torch.tensor(floats(tensor).reshape(tensor.shape))
        setattr(module, name, torch.nn.Parameter(values))
    out = forward(*inputs, **named)
    for name in own:
        setattr(module, name, torch.nn.Parameter(getattr(module, name).to("meta")))
    return out
