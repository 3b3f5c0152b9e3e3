"""transformers' model of a checkpoint, holding no more than one module's weights at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.names import bare, by_bare_name
from ggufsmith.container import Tensor
from ggufsmith.evaluate.verify.models import build_model
from ggufsmith.quant.codec import floats


class StreamedModel:
    """Each parameter is a stand-in that takes no memory, and is read when its module runs.

    Between making one and calling `start`, its modules may be wrapped, as PEFT does.
    """

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        with _without_storage():
            model_type = arch.from_config(config, "native").model_types[0]
            self.model = build_model(config.values, model_type)
        self._held, self._sources = by_bare_name(tensors), dict[Any, str]()
        stand_ins = {}  # by parameter, so that transformers decides what is tied
        for name, parameter in self.model.named_parameters():
            stand_ins[parameter] = torch.nn.Parameter(_nothing(parameter), requires_grad=False)
            self._sources[stand_ins[parameter]] = bare(name)
        saved = self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():  # which are small
            if name in saved and (tensor := self._held.get(bare(name))):
                buffer.copy_(as_torch(tensor))
        self.names = []  # of the modules that have parameters of their own
        for name, module in self.model.named_modules():
            own = dict(module.named_parameters(recurse=False))
            self.names += [name] * bool(own)
            for key, parameter in own.items():
                setattr(module, key, stand_ins[parameter])

    def make_room_for(self, names: set[str]) -> None:
        """Give real memory to the parameters with these bare names, which are to be overwritten."""
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if bare(name) in names and parameter in self._sources:
                tensor = self._held.get(self._sources.pop(parameter))
                fits = tensor and tensor.shape == parameter.shape
                parameter.data = (
                    as_torch(tensor) if tensor and fits else torch.zeros(parameter.shape)
                )

    def start(self) -> None:
        for parameter, name in self._sources.items():
            if (shape := self._held[name].shape) != parameter.shape:
                raise ValueError(f"{name} has the shape {shape}, not {tuple(parameter.shape)}")
        for name in self.names:
            module = self.model.get_submodule(name)
            own = {
                p: self._held[self._sources[p]] for p in module.parameters() if p in self._sources
            }
            is_plain = len(own) == len(list(module.parameters())) and not any(module.children())
            if is_plain and type(module) is torch.nn.Linear:
                module.forward = partial(_linear, *own.values())
            elif is_plain and takes_ids(module):
                module.padding_idx = None
                module.forward = partial(_lookup, module.forward, module.weight, *own.values())
            elif is_plain and _holds_experts(module):
                for key, parameter in list(module.named_parameters()):
                    delattr(module, key)
                    setattr(module, key, _Stack(own[parameter]))
            elif own:
                module.forward = partial(_with_weights, module.forward, own)


class _Stack:
    """In the place of a parameter that is only indexed, by expert."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.shape = tensor, tensor.shape

    def __getitem__(self, expert: Any) -> Any:
        return as_torch(self._tensor[int(expert)])


def takes_ids(module: Any) -> bool:
    """Whether it is an embedding, but for one that works its positions out for itself."""
    return isinstance(module, torch.nn.Embedding) and not hasattr(module, "offset")


def _holds_experts(module: Any) -> bool:
    has_stack = any(parameter.ndim == 3 for parameter in module.parameters())
    return has_stack and not isinstance(module, torch.nn.Conv1d)


def as_torch(tensor: Tensor) -> Any:
    return torch.tensor(floats(tensor).reshape(tensor.shape))


@contextmanager
def _without_storage() -> Iterator[None]:
    """Parameters get no memory, while buffers such as rotary frequencies are computed as usual."""

    def empty(module: Any, name: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(empty):
        yield


def _nothing(like: Any) -> Any:
    """On the CPU, since PEFT puts an adapter where its module's weights are."""
    return torch.zeros(()).expand(like.shape)


def _linear(weight: Tensor, *bias_and_input: Any) -> Any:
    """A block of rows at a time: a head can be larger than all the rest of a layer."""
    *bias, x = bias_and_input
    out = torch.empty((*x.shape[:-1], weight.rows))
    for start, stop in weight.row_blocks(1 << 22):
        out[..., start:stop] = x @ torch.tensor(floats(weight, start, stop)).T
    return out + as_torch(*bias) if bias else out


def _lookup(forward: Callable[[Any], Any], parameter: Any, weight: Tensor, ids: Any) -> Any:
    """Only the rows of these ids are read."""
    rows = np.concatenate([floats(weight, id, id + 1) for id in ids.ravel().tolist()])
    positions = torch.arange(ids.numel()).reshape(ids.shape)
    return _with_weights(forward, {parameter: Tensor.of(weight.name, rows)}, positions)


def _with_weights(
    forward: Callable[..., Any], own: Mapping[Any, Tensor], *inputs: Any, **named: Any
) -> Any:
    stand_ins = {parameter: parameter.data for parameter in own}
    for parameter, tensor in own.items():
        parameter.data = as_torch(tensor)
    out = forward(*inputs, **named)
    for parameter, stand_in in stand_ins.items():
        parameter.data = stand_in
    return out
