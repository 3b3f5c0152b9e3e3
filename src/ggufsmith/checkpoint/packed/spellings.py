"""Gathers a checkpoint's quantization settings from wherever its library left them."""

from pathlib import Path
from typing import Any

from ggufsmith.arch.config import Config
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


def with_quantization(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """config.json's `values`, with every other spelling moved into `quantization_config`."""
    config = Config(str(folder / "config.json"), values)
    settings = dict(config.section("quantization_config").values)
    if not settings and (older := config.section("compression_config")).values:
        inner = older.section("quantization_config").values
        settings = {"quant_method": "compressed-tensors", **older.values, **inner}
    if isinstance(mlx := values.get("quantization"), dict) and "bits" in mlx:
        settings = mlx | {"quant_method": "mlx"}
    for name, method in _SIDE_METHODS.items():
        wanted = not settings or str(settings.get("quant_method", "")).lower() == method
        if wanted and (folder / name).exists():
            settings = {"quant_method": method} | _read_side_file(folder / name) | settings
    moved = ("quantization_config", "compression_config", "quantization")
    rest = {name: value for name, value in values.items() if name not in moved}
    return rest | ({"quantization_config": settings} if settings else {})


def _read_side_file(path: Path) -> dict[str, Any]:
    saved = read_json(path)
    inner = Config(str(path), saved).section("quantization").values  # ModelOpt's
    found = {_AWQ_NAMES.get(name, name): value for name, value in (inner or saved).items()}
    return ({"quant_method": "gptq"} if "desc_act" in found else {}) | found
