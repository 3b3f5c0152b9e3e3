"""Reads an adapter as it was saved: by PEFT, by mlx-lm, or inside a whole model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.arch.config import Config
from ggufsmith.arch.schema import conformed
from ggufsmith.arch.transforms import transposed
from ggufsmith.checkpoint.adapter.settings import CONFIG_FILE, SCHEMA, AdapterSettings
from ggufsmith.checkpoint.names import bare, unwrapped
from ggufsmith.checkpoint.weight_files import MLX_ADAPTER, adapter_files, names_in, read_tensors
from ggufsmith.container import FLOAT_TYPES, Tensor
from ggufsmith.errors import Error, listed
from ggufsmith.files import read_json

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"

# A whole model's state has the adapter's name, such as "default", in its keys too.
_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.(?P<adapter>[^.]+?))??(?:\.weight|(?P<bias>\.bias))?"
)
# PEFT wraps a layer's experts once for each of their stacks, so there the nesting tells them apart.
_OF_EXPERTS = re.compile(r"\.experts(?:\.base_layer)+\.lora_")
_ORIGINAL = re.compile(r"\.(?:token_adapter\.)?(?:base_layer|original_module)(?=\.)")
_TRAINED_COPY = re.compile(r"\.modules_to_save(?:\.default|\.[^.]+(?=\.[^.]+$))?(?=\.)")
_FOR_TRAINING = re.compile(
    r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)"
)
_FUSE_WITH_MLX = "merge it with `mlx_lm.fuse`, and convert what that saves"


@dataclass(frozen=True)
class Adapter:
    settings: AdapterSettings
    parts: dict[str, dict[str, Tensor]]  # by module, and then such as "lora_A" or "lora_B.bias"
    # Whole tensors, by bare name. A tied head shares what overwrites the base, but not a copy.
    overwrites: dict[str, Tensor]
    copies: dict[str, Tensor]
    whole: dict[str, Tensor]  # both kinds, named as in a file of PEFT's
    from_mlx: bool = False


def read_settings(folder: Path) -> AdapterSettings:
    """mlx-lm's are given in PEFT's terms."""
    path = folder / CONFIG_FILE
    if not path.exists():
        inside = sorted(found.parent.name for found in folder.glob(f"*/{CONFIG_FILE}"))
        way_out = "copy it there from the training run"
        way_out = f"name one of its folders: {listed(inside)}" if inside else way_out
        cause = f"has no {CONFIG_FILE}, which holds the adapter's lora_alpha"
        raise Error(cause, way_out, file=folder)
    values = read_json(path)
    if "peft_type" not in values and values.keys() & {"lora_parameters", "fine_tune_type"}:
        values = _from_mlx(Config(str(path), values))
    settings = AdapterSettings(str(path), conformed(values, SCHEMA, path))
    settings.check()
    return settings


def read_adapter(folder: Path) -> Adapter:
    settings, files = read_settings(folder), adapter_files(names_in(folder))
    if not files:
        way_out = "name the folder that PEFT saved the adapter in"
        raise Error("has no adapter_model.safetensors or .bin", way_out, file=folder)
    tensors = unwrapped(read_tensors(folder / files[0]), folder)
    if files[0] != MLX_ADAPTER:
        return sorted_by_role(tensors, settings)
    return replace(sorted_by_role(_mlx_factors(tensors, folder), settings), from_mlx=True)


def split_off_adapter(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The base under its usual names, and the adapter, of a model that PEFT may have wrapped."""
    base, adapter = {}, {}
    for name, tensor in tensors.items():
        if _PART.fullmatch(name) or _TRAINED_COPY.search(name) or _FOR_TRAINING.search(name):
            adapter[name] = tensor
        else:
            name = _ORIGINAL.sub("", name)
            base[name] = replace(tensor, name=name)
    return base, adapter


def sorted_by_role(tensors: Mapping[str, Tensor], settings: AdapterSettings) -> Adapter:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    overwrites, copies, whole, adapter_names = {}, {}, {}, set()
    if not tensors:
        raise Error("the adapter holds no tensors", "save it again", file=settings.folder)
    for name, tensor in tensors.items():
        if _FOR_TRAINING.search(name):
            continue
        if tensor.type not in FLOAT_TYPES or 0 in tensor.shape:
            way_out = "save the adapter again, gathered from all the processes that trained it"
            raise Error(f"{name} is empty or no float", way_out, file=settings.folder)
        plain = _TRAINED_COPY.sub("", _ORIGINAL.sub("", name))
        is_copy = _TRAINED_COPY.search(name) or settings.saves(plain.rpartition(".")[0])
        if found := _PART.fullmatch(name if _OF_EXPERTS.search(name) else _ORIGINAL.sub("", name)):
            parts[found["module"]][found["part"] + (found["bias"] or "")] = tensor
            adapter_names.add(found["adapter"])
            continue
        whole[_TRAINED_COPY.sub("", name)] = tensor
        if is_copy and not _ORIGINAL.search(name):
            copies[bare(plain)] = replace(tensor, name=plain)
        else:
            overwrites[bare(plain)] = replace(tensor, name=plain)
    if len(adapter_names) > 1:
        way_out = "save the one that you want with PEFT's save_pretrained"
        raise Error("holds several adapters at once", way_out, file=settings.folder)
    return Adapter(settings, dict(parts), overwrites, copies, whole)


def _from_mlx(config: Config) -> dict[str, object]:
    kind = config.get("fine_tune_type", str, "lora")
    if kind != "lora" or config.optional("use_dora", bool):
        cause = f"an MLX adapter with fine_tune_type {kind:.40} cannot be merged here"
        raise Error(cause, _FUSE_WITH_MLX, file=config.source)
    lora = config.section("lora_parameters")
    rank = lora.get("rank", int)
    return {
        "base_model_name_or_path": config.optional("model", str),
        "r": rank,
        "lora_alpha": rank * lora.get("scale", float),
        "target_modules": ".*",  # it records no more than its tensors show
    }


def _mlx_factors(tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """mlx-lm's lora_a is [inputs, rank] and its lora_b [rank, outputs]: PEFT's, transposed."""
    factors = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        is_factor = part in ("lora_a", "lora_b") and len(tensor.shape) == 2 and all(tensor.shape)
        # On a tied embedding, mlx-lm's LoRA changes the head too, and PEFT's does not.
        if not is_factor or module.endswith(("embed_tokens", "wte", "wpe")):
            raise Error(
                f"an MLX adapter's {name} cannot be merged here", _FUSE_WITH_MLX, file=folder
            )
        factors[f"{module}.lora_{part[-1].upper()}"] = transposed(tensor)
    return factors
