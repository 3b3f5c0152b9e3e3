"""Gathers a checkpoint's quantization settings from wherever its library left them."""

from pathlib import Path
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.schema import Schema, conformed
from ggufsmith.checkpoint.packed.settings import is_decoded
from ggufsmith.files import read_json

# Each with the method that it stands for, unless its settings tell otherwise.
_SIDE_METHODS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
    "hf_quant_config.json": "modelopt",
}
SIDE_FILES = tuple(_SIDE_METHODS)
_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def _optional(kind: Schema, *names: str) -> dict[str, Schema]:
    return dict.fromkeys(names, (kind, None))


# The types of all that is read. They are checked here, where a setting's file is still known.
_BLOCK = ([int], str, None)
_MODULE = _optional(int, "bits", "group_size", "act_bits") | _optional(str, "mode")
_WEIGHTS = {
    **_optional(int, "num_bits", "group_size"),
    **_optional(bool, "symmetric"),
    **_optional(str, "type"),
    "block_structure": _BLOCK,
}
_GROUP = _optional([str], "targets") | _optional(_WEIGHTS, "weights") | _optional(str, "format")
_SETTINGS = {
    **_MODULE,
    **_optional(int, *_AWQ_NAMES),
    **_optional(bool, "is_marlin_format", "load_in_8bit", "sym"),
    **_optional(str, "quant_method", "format", "checkpoint_format", "packing_format", "backend"),
    **_optional(str, "data_type", "quant_algo", "quantization_status", "weight_scale_semantics"),
    **_optional({"*": (_GROUP, [str])}, "config_groups"),
    **_optional({"*": (_MODULE, bool, None)}, "dynamic", "extra_config"),
    "weight_block_size": _BLOCK,
}
_MLX = _MODULE | {"*": (_MODULE, bool, str, float, list, None)}  # an object is a module's own


def with_quantization(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """config.json's `values`, with every other spelling moved into `quantization_config`."""
    config = Config(str(folder / "config.json"), values)
    settings = _settings_in(config, "quantization_config")
    if not settings and (older := _settings_in(config, "compression_config")):
        inner = _settings_in(config.section("compression_config"), "quantization_config")
        settings = {"quant_method": "compressed-tensors", **older, **inner}
    if isinstance(mlx := values.get("quantization"), dict) and "bits" in mlx:
        settings = config.typed("quantization", _MLX) | {"quant_method": "mlx"}
    for name, method in _SIDE_METHODS.items():
        wanted = not settings or str(settings.get("quant_method", "")).lower() == method
        if wanted and (folder / name).exists():
            settings = {"quant_method": method} | _read_side_file(folder / name) | settings
    moved = ("quantization_config", "compression_config", "quantization")
    rest = {name: value for name, value in values.items() if name not in moved}
    return rest | ({"quantization_config": settings} if settings else {})


def _settings_in(config: Config, name: str) -> dict[str, Any]:
    """A method that is not decoded has types of its own, and is refused by its name."""
    section = config.section(name)
    if section.values and is_decoded(section.get("quant_method", str, "")):
        return config.typed(name, _SETTINGS)
    return dict(section.values)


def _read_side_file(path: Path) -> dict[str, Any]:
    saved = conformed(read_json(path), _SETTINGS, path)
    inner = _settings_in(Config(str(path), saved), "quantization")  # ModelOpt's
    found = {_AWQ_NAMES.get(name, name): value for name, value in (inner or saved).items()}
    return ({"quant_method": "gptq"} if "desc_act" in found else {}) | found
