"""Writes an adapter as a GGUF file of its own, or merges one into a GGUF file."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ggufsmith import arch
from ggufsmith.arch.adapted import refuse_adapter
from ggufsmith.checkpoint.adapter.alone import open_alone
from ggufsmith.checkpoint.adapter.applying import merged_tensors
from ggufsmith.checkpoint.adapter.opening import open_changes
from ggufsmith.checkpoint.provenance import of_merge
from ggufsmith.container import F16, FLOAT_TYPES, Tensor, Weights, scalar
from ggufsmith.container.types import Q8_0
from ggufsmith.convert.options import ConvertOptions, Targets
from ggufsmith.convert.output import Output, is_folder
from ggufsmith.convert.room import check_room
from ggufsmith.convert.stream import write_outputs
from ggufsmith.errors import Error, held_notices, listed
from ggufsmith.files import StrPath, name_as_text
from ggufsmith.quant.fingerprint import fingerprint_keys
from ggufsmith.quant.mixes import Mix, TypeChoice, is_mxfp4_stack, mix_named
from ggufsmith.text.keys import PHI3_NAME

_TYPES = {type.name for type in (*FLOAT_TYPES, Q8_0)}
_OPTIONS = ("type", "dry_run", "force", "threads", "progress", "on_plan")
_SPELLED = {"tensor_types": "tensor-type"}


def convert_adapter(
    source: StrPath,
    output: StrPath | None,
    revision: str | None,
    layout: str,
    lora: StrPath | None,
    name: str | None,
    options: ConvertOptions,
) -> list[Path]:
    """`source` is the adapter; or with `lora`, its base, of which only the config is read."""
    mixes = _mixes(options)
    with held_notices():
        weights, stem = open_alone(source, revision, layout, lora, name)
        paths = _paths(output, stem, mixes)
        outputs = [_planned(weights, mix, path) for mix, path in zip(mixes, paths, strict=True)]
        if not options.get("dry_run"):
            check_room(outputs, options.get("force", False))
    for each in outputs:
        if on_plan := options.get("on_plan"):
            on_plan(each)
    if not options.get("dry_run"):
        write_outputs(weights, outputs, options)
    return paths


def with_adapter(
    base: Weights, name: str, lora: StrPath | None, requantize: bool = False, rename: bool = True
) -> tuple[Weights, str]:
    """Merged, with the name for its files. Only with `requantize` may the base be quantized."""
    refuse_adapter(base)
    if lora is None:
        return base, name
    changes = open_changes(base, lora)
    if not requantize and (found := next(filter(_is_rounded, base.tensors.values()), None)):
        raise Error(
            f"{found.name} is already {found.type}, and rounding it again may undo the adapter",
            "start from the checkpoint or a 16-bit file, run it with --lora as it is, or add "
            "--allow-requantize",
            file=base.source,
        )
    metadata = of_merge(base.metadata, changes.keys)
    if rename:  # llama.cpp chooses a tokenizer's rule by the name, so the base's part stays
        names = scalar(base, "general.name", str), PHI3_NAME.sub(r"\1 3", changes.name)
        metadata["general.name"] = name_as_text(" + ".join(filter(None, names)))
    weights = Weights(base.source, metadata, merged_tensors(base, changes))
    _warn_of_new_obstacle(base, weights)
    return weights, changes.name if rename else name


def _is_rounded(tensor: Tensor) -> bool:
    return tensor.type.quantized and not is_mxfp4_stack(tensor)


def _warn_of_new_obstacle(base: Weights, merged: Weights) -> None:
    with suppress(Error):  # any architecture can be quantized
        before, after = map(arch.from_weights(base).stock_obstacle, (base.tensors, merged.tensors))
        if after and not before:
            arch.warn_of_obstacle(base.source, after)


def _mixes(options: ConvertOptions) -> list[Mix]:
    given: Mapping[str, object] = options
    if others := [name for name, value in given.items() if value and name not in _OPTIONS]:
        flags = [f"--{_SPELLED.get(name, name).replace('_', '-')}" for name in others]
        way_out = "leave that out, or leave out --adapter-only to merge the adapter"
        raise Error(f"an adapter alone takes no {listed(flags)}", way_out)
    mixes = Targets.of(options).mixes or [mix_named("F32")]
    if coarse := [mix.name for mix in mixes if mix.name not in _TYPES]:
        way_out = f"choose among {', '.join(sorted(_TYPES))}; its base may have any type"
        raise Error(f"an adapter alone cannot be {listed(coarse)}", way_out)
    return mixes


def _paths(output: StrPath | None, name: str, mixes: list[Mix]) -> list[Path]:
    """In a folder, they differ from those of the merged model."""
    target = Path(output or ".")
    if not is_folder(output, len(mixes)):
        return [target]
    return [target / f"{name.replace('/', '-')}-{mix.name}-LoRA.gguf" for mix in mixes]


def _planned(weights: Weights, mix: Mix, path: Path) -> Output:
    """A factor's rows may be as short as the rank."""
    choices = {
        name: TypeChoice(F16 if tensor.width % mix.base.block_weights else mix.base, mix.base)
        for name, tensor in weights.tensors.items()
    }
    return Output(path, weights, mix, choices, keys=fingerprint_keys(weights, blank=True))
