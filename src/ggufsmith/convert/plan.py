"""Decides each output's path, keys and tensor types, before any weight is read."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggufsmith.calibrate.allocation import guess_losses
from ggufsmith.calibrate.fused import named_as_in
from ggufsmith.calibrate.imatrix import Importance, check_importance, read_imatrix
from ggufsmith.container import Metadata, Weights
from ggufsmith.container.types import MXFP4
from ggufsmith.convert.options import ConvertOptions, Targets
from ggufsmith.convert.output import Output, is_folder, lossless_types
from ggufsmith.errors import Error, listed, warn
from ggufsmith.files import StrPath, name_as_text
from ggufsmith.quant.fingerprint import CALIBRATION_TEXT, fingerprint_keys
from ggufsmith.quant.mixes import (
    MIXES,
    Mix,
    TypeChoice,
    choose_types,
    is_mxfp4_stack,
    overridden,
    quantizable,
    without_type,
)

if TYPE_CHECKING:
    from ggufsmith.calibrate.calibration import Calibration

_NEED_GUIDANCE = {mix.name for mix in MIXES if mix.needs_importance}


def plan(
    weights: Weights, name: str, output: StrPath | None, options: ConvertOptions, targets: Targets
) -> list[Output]:
    """`output` is a file for one type, and a folder of NAME-TYPE.gguf files for several."""
    if not any(map(quantizable, weights.tensors.values())):
        raise Error("it holds no weight matrices", "name a model", file=weights.source)
    mixes, sizes, overrides, shard_bytes = targets
    importance, keys = _importance(weights, mixes, options)
    guided = bool(keys)
    recipes = [(mix, choose_types(weights, mix, has_importance=guided)) for mix in mixes]
    if not guided and (coarse := sorted({t.name for t in overrides.values()} & _NEED_GUIDANCE)):
        warn(f"{weights.source}: {listed(coarse)} loses very much without --imatrix or --calibrate")
    keys |= fingerprint_keys(weights, blank=True)
    if sizes or not mixes:
        mix, choices = lossless_types(weights)
        recipes += [(replace(mix, name=name), choices) for name in sizes or [mix.name]]

    target, stem = Path(output or "."), without_type(name).replace("/", "-")
    in_folder = is_folder(output, len(recipes))
    outputs = []
    for mix, choices in recipes:
        path = target / f"{stem}-{mix.name}.gguf" if in_folder else target
        pinned = _kept(weights, mix, options) | overridden(weights, overrides)
        planned = Output(path, weights, mix, choices | pinned, importance, keys, shard_bytes)
        if mix.name in sizes:
            limit = sizes[mix.name].for_model(weights)
            planned = replace(planned, limit=limit, pinned=frozenset(pinned))
            planned = _fitted(planned, guided, options)
            limit.review(planned)
        if mix.experts and not any(len(t.shape) == 3 for t in weights.tensors.values()):
            cause = f"{mix.name} is for a mixture's experts, and this model has none"
            raise Error(cause, "choose Q4_K_M, or --tensor-type '*=MXFP4'", file=weights.source)
        _check_row_lengths(planned, options.get("strict", False))
        if not options.get("allow_requantize"):
            _refuse_to_requantize(planned)
        outputs.append(planned)
    return outputs


def plan_calibration(outputs: list[Output], options: ConvertOptions) -> "Calibration | None":
    """None if none was asked for, or if it would change nothing."""
    weights = outputs[0].weights
    if (text := options.get("calibrate")) is None:
        return None
    if any(output.quantized or output.limit for output in outputs):
        from ggufsmith.calibrate.calibration import Calibration  # which imports the runtime
        from ggufsmith.runtime.backends import Placement

        placement = Placement(options.get("backend"), options.get("threads"), options.get("device"))
        tokens, effort = options.get("calibration_tokens"), options.get("effort") or "normal"
        return Calibration(weights, text, tokens, effort, placement, min(o.path for o in outputs))
    if not options.get("type"):
        raise Error("--calibrate has nothing to round", "add a type, such as -t Q4_K_M, or --size")
    warn(f"{weights.source}: {outputs[0].mix.name} has nothing for --calibrate to round")
    return None


def _importance(
    weights: Weights, mixes: list[Mix], options: ConvertOptions
) -> tuple[Importance, Metadata]:
    path, text = options.get("imatrix"), options.get("calibrate")
    if text is not None:
        if path is not None:
            raise Error("--calibrate measures all that --imatrix holds", "give only one of them")
        return {}, {CALIBRATION_TEXT: name_as_text(Path(text).name)}
    needy = [mix.name for mix in mixes if mix.needs_importance]
    if path is None:
        if needy:
            cause = f"{needy[0]} needs --imatrix or --calibrate"
            way_out = "`--calibrate self` needs no text, and Q2_K and IQ3_S need neither"
            raise Error(cause, way_out, file=weights.source)
        return {}, {}
    importance = named_as_in(weights, read_imatrix(path))
    check_importance(importance, weights, str(path), complete=bool(needy))
    return importance, {
        "quantize.imatrix.file": name_as_text(Path(path).name),
        "quantize.imatrix.entries_count": len(importance),
    }


def _fitted(planned: Output, guided: bool, options: ConvertOptions) -> Output:
    """A refusal names all that it would take, so that its way out leads to no second one."""
    try:
        return planned.fitted(guess_losses(planned.weights, codebooks=guided))
    except Error as error:
        free = (t for t in planned.weights.tensors.values() if t.name not in planned.pinned)
        if options.get("allow_requantize") or not any(t.type.quantized for t in free):
            raise
        way_out = f"{error.way_out}; it is quantized already, so add --allow-requantize too"
        raise Error(error.cause, way_out, file=error.file) from error


def _kept(weights: Weights, mix: Mix, options: ConvertOptions) -> dict[str, TypeChoice]:
    if not mix.base.quantized or options.get("allow_requantize"):
        return {}
    stacks = filter(is_mxfp4_stack, weights.tensors.values())
    return {stack.name: TypeChoice(MXFP4, MXFP4) for stack in stacks}


def _check_row_lengths(output: Output, strict: bool) -> None:
    forced = {name: c for name, c in output.choices.items() if c.type != c.wanted}
    if not forced:
        return
    widths = sorted({output.weights.tensors[name].width for name in forced})
    cause = (
        f"rows of {listed(list(map(str, widths)))} do not divide into "
        f"the blocks of {listed(sorted({c.wanted.name for c in forced.values()}))}, so "
        f"{output.mix.name} takes a larger type for {len(forced)} of its tensors"
    )
    if strict:
        way_out = "choose types that fit, with -t or --tensor-type, or drop --strict"
        raise Error(cause, way_out, file=output.weights.source)
    warn(f"{output.weights.source}: {cause}, and {output.bits_per_weight:.2f} bits a weight in all")


def _refuse_to_requantize(output: Output) -> None:
    for name, tensor in output.weights.tensors.items():
        type = output.choices[name].type
        if tensor.type.quantized and type.quantized and type != tensor.type:
            cause = f"{name} is already {tensor.type}, and quantizing twice loses more"
            way_out = "start from the checkpoint or a 16-bit file, or add --allow-requantize"
            raise Error(cause, way_out, file=output.weights.source)
