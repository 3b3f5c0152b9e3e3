"""What a quantization_config says, and the forms that are refused from it alone."""

from collections.abc import Iterator

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.packed.parts import WAY_OUT
from ggufsmith.errors import Error

GPTQ_BITS = (2, 3, 4, 8)
# Method -> the forms that are decoded, or None where the tensors tell.
_FORMS = {
    **dict.fromkeys(["", "bitsandbytes", "mlx", "modelopt", "modelopt_mixed", "mxfp4"]),
    **dict.fromkeys(["fp8", "fbgemm_fp8", "mxfp8"]),
    "gptq": ("", "gptq", "gptq_v2"),
    "awq": ("", "gemm", "gemv", "exllama", "ipex"),  # the last two repack gemm when they load it
    "auto-round": (
        "",
        "auto_round",
        *(f"auto_round:{name}" for name in ("auto_gptq", "gptq", "gptqmodel", "auto_awq", "awq")),
    ),
    "compressed-tensors": (
        *("", "dense", "fakequant", "mixed-precision"),
        *(f"{name}-quantized" for name in ("int", "float", "naive", "pack", "mxfp8")),
        *(f"{name}-pack-quantized" for name in ("nvfp4", "mxfp4")),
    ),
}
# Each changes the function beyond what the matrices say.
_ADDITIONS = ("transform_config", "rotation", "rotation_config", "hadamard_config", "adapter")


def method_of(settings: Config) -> str:
    return settings.get("quant_method", str, "").lower()


def is_decoded(method: str) -> bool:
    return method.lower() in _FORMS


def form_of(settings: Config) -> str:
    if settings.values.get("backend") == "llm-awq":
        return "llm-awq"
    if settings.values.get("is_marlin_format"):
        return "marlin"
    own = {"awq": ["version"], "auto-round": ["packing_format"]}.get(method_of(settings), [])
    forms = (settings.get(name, str, "") for name in (*own, "checkpoint_format", "format"))
    return next(filter(None, forms), "").lower()


def schemes(settings: Config) -> list[Config]:
    """compressed-tensors' groups. One that is given as a preset's targets has nothing else."""
    groups = settings.section("config_groups")
    return [
        Config(groups.source, {"targets": group}) if type(group) is list else groups.section(name)
        for name, group in groups.values.items()
    ]


def stated(settings: Config, name: str) -> set[int]:
    """The model's value, and those that GPTQModel or AutoRound gave to single modules."""
    tables = (settings.section(table).values for table in ("dynamic", "extra_config"))
    overrides = (own for table in tables for own in table.values() if isinstance(own, dict))
    found = (
        Config(settings.source, own).optional(name, int) for own in (settings.values, *overrides)
    )
    return {value for value in found if value is not None}


def check_quantization(config: Config) -> None:
    """Refuse by name, from the config alone, the forms that are not decoded."""
    settings = config.section("quantization_config")
    if form := next(_unknown_forms(settings), None):
        raise Error(f"cannot decode weights quantized as {form:.80}", WAY_OUT, file=config.source)


def _unknown_forms(settings: Config) -> Iterator[str]:
    method = method_of(settings)
    if method not in _FORMS:
        yield method
    yield from (f"{method} with its {name}" for name in _ADDITIONS if settings.values.get(name))
    if not (known := _FORMS[method]):
        return
    if (form := form_of(settings)) not in known:
        yield f"{method} {form}"
    if method == "compressed-tensors":
        if (sparse := settings.section("sparsity_config").get("format", str, "dense")) != "dense":
            yield f"{method} {sparse}"
        for scheme in schemes(settings):
            if (form := form_of(scheme)) not in known:
                yield f"{method} {form}"
            weights = scheme.section("weights")
            if (kind := weights.get("type", str, "int").lower()) not in ("int", "float"):
                yield f"{method} {kind}"
            if weights.values.get("dynamic") == "local" or weights.optional("dynamic", bool):
                yield f"{method} with dynamic weights"
    elif (bits := settings.get("bits", int, 4)) not in ((4,) if is_awq(settings) else GPTQ_BITS):
        yield f"{method} {bits}-bit"
    elif not (kind := settings.get("data_type", str, "int")).startswith("int"):
        yield f"{method} {kind}"


def is_awq(settings: Config) -> bool:
    return method_of(settings) == "awq" or form_of(settings).endswith("awq")


def quantizes_activations(config: Config) -> bool:
    """Or the KV cache."""
    settings = config.section("quantization_config")
    keys = ("input_activations", "output_activations", "kv_cache_scheme", "kv_cache_quant_algo")
    holders = (settings, *schemes(settings))
    algorithm = str(settings.values.get("quant_algo") or "A16")
    return (
        any(holder.values.get(key) for holder in holders for key in keys)
        or method_of(settings) in ("fp8", "fbgemm_fp8", "mxfp8")
        or ("A16" not in algorithm and not algorithm.endswith("_WO"))
        or settings.get("act_bits", int, 16) < 16
        or bool(settings.values.get("load_in_8bit") or config.values.get("quantize_activations"))
    )
