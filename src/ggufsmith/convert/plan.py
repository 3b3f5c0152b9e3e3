"""Decides each output's path, keys and tensor types, before any weight is read."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ggufsmith.container.types import F32, TensorType
from ggufsmith.container.values import scalar
from ggufsmith.container.weights import Metadata, Weights
from ggufsmith.container.writer import FileLayout
from ggufsmith.convert.options import Options
from ggufsmith.convert.request import Request
from ggufsmith.errors import Error, listed, warn
from ggufsmith.files import StrPath
from ggufsmith.quant.allocation import Losses, allocate, guess_losses
from ggufsmith.quant.imatrix import Importance, check_importance, read_imatrix
from ggufsmith.quant.mixes import (
    MIXES,
    Choice,
    Mix,
    choose_types,
    mix_named,
    overridden,
    quantizable,
)

QUANTIZATION_VERSION = 2
_UNKNOWN_FILE_TYPE = 1024  # llama.cpp's "guessed"
_TYPE_SUFFIX = re.compile(f"(?<=.)[-._]({'|'.join(mix.name for mix in MIXES)})$", re.IGNORECASE)


@dataclass(frozen=True)
class Output:
    """What `on_plan` is given. Of its members, `paths`, `size` and `types` are public."""

    path: Path
    weights: Weights
    mix: Mix
    choices: dict[str, Choice]
    importance: Importance = field(default_factory=dict)
    keys: Metadata = field(default_factory=dict)  # that say how it was quantized
    shard_bytes: int | None = None  # the most that one file may have
    most_bytes: int | None = None  # that the whole may have, where a size chooses the types
    pinned: frozenset[str] = frozenset()  # the tensors whose type the user chose

    @cached_property
    def layout(self) -> FileLayout:
        metadata = self.weights.metadata | (self.keys if self.quantized else {})
        metadata["general.file_type"] = self.mix.file_type
        metadata["general.quantization_version"] = QUANTIZATION_VERSION
        tensors = self.weights.tensors.values()
        entries = [(t, self.choices[t.name].type) for t in tensors]
        return FileLayout(metadata, entries, self.shard_bytes)

    @property
    def quantized(self) -> bool:
        return any(choice.type.quantized for choice in self.choices.values())

    @property
    def paths(self) -> list[Path]:
        """`path`, or the shards that are named after it."""
        return self.layout.paths(self.path)

    @property
    def size(self) -> int:
        """Bytes, of all shards together."""
        return self.layout.size

    @property
    def types(self) -> dict[str, str]:
        """The name of each tensor's type."""
        return {name: choice.type.name for name, choice in self.choices.items()}

    @property
    def bits_per_weight(self) -> float:
        tensors = self.weights.tensors.values()
        size = sum(t.rows * self.choices[t.name].type.row_bytes(t.width) for t in tensors)
        return 8 * size / sum(t.rows * t.width for t in tensors)

    def fitted(self, losses: Losses) -> "Output":
        """With the types that lose the least within `most_bytes`."""
        assert self.most_bytes is not None
        free = {name: by_type for name, by_type in losses.items() if name not in self.pinned}
        current = {name: self.choices[name].type for name in free}
        growth = self.most_bytes - self.layout.size
        while True:
            types = allocate(self.weights, free, current, growth)
            choices = self.choices | {name: Choice(type, type) for name, type in types.items()}
            commonest = _mix_of(_commonest(self.weights, choices), self.mix.file_type)
            output = replace(self, choices=choices, mix=replace(commonest, name=self.mix.name))
            excess = output.size - self.most_bytes
            if excess <= 0:
                return output
            if types == allocate(self.weights, free, current, -self.layout.size):
                raise Error(
                    f"its smallest file has {output.size:,} bytes, more than {self.most_bytes:,}",
                    "allow a larger --size",
                    file=self.weights.source,
                )
            growth -= excess  # more shards have more headers


def plan(
    weights: Weights, name: str, output: StrPath | None, options: Options, request: Request
) -> list[Output]:
    """`output` is a file for one type, and a folder of NAME-TYPE.gguf files for several."""
    if not any(map(quantizable, weights.tensors.values())):
        raise Error("it holds no weight matrices", "name a model", file=weights.source)
    mixes, sizes, overrides, shard_bytes = request
    importance, keys = _importance(weights, mixes, options)
    recipes = [(mix, choose_types(weights, mix, has_importance=bool(keys))) for mix in mixes]
    if not mixes:
        mix, choices = _lossless(weights)
        recipes = [(replace(mix, name=name), choices) for name in sizes or [mix.name]]

    target, stem = Path(output or "."), _TYPE_SUFFIX.sub("", name).replace("/", "-")
    is_folder = len(recipes) > 1 or target.is_dir() or str(output).endswith("/")
    if is_folder and target.is_file():
        raise Error("is a file", "name a folder to write into", file=target)
    pinned = overridden(weights, overrides)
    outputs = []
    for mix, choices in recipes:
        path = target / f"{stem}-{mix.name}.gguf" if is_folder else target
        planned = Output(path, weights, mix, choices | pinned, importance, keys, shard_bytes)
        if sizes:
            planned = replace(planned, most_bytes=sizes[mix.name], pinned=frozenset(pinned))
            planned = planned.fitted(guess_losses(weights))
        _check_row_lengths(planned, options.get("strict", False))
        if not options.get("allow_requantize"):
            _refuse_to_requantize(planned)
        outputs.append(planned)
    return outputs


def _commonest(weights: Weights, choices: dict[str, Choice]) -> TensorType:
    shares: Counter[TensorType] = Counter()
    for name, choice in choices.items():
        shares[choice.type] += weights.tensors[name].rows * weights.tensors[name].width
    return shares.most_common(1)[0][0]


def _lossless(weights: Weights) -> tuple[Mix, dict[str, Choice]]:
    """Each matrix keeps its type, and a file that has no mix yet is named for the commonest."""
    types = {
        name: F32 if choice.type == F32 else weights.tensors[name].type
        for name, choice in choose_types(weights, mix_named("F16")).items()
    }
    choices = {name: Choice(type, type) for name, type in types.items()}
    commonest = _commonest(weights, choices)
    file_type = scalar(weights, "general.file_type", int)
    if commonest.quantized and file_type is not None:
        named = (mix.name for mix in MIXES if mix.file_type == file_type)
        mix = Mix(next(named, commonest.name), file_type, commonest)
    else:
        mix = _mix_of(commonest, _UNKNOWN_FILE_TYPE)
    return mix, choices


def _mix_of(type: TensorType, file_type: int) -> Mix:
    """`file_type` serves for a type that we can copy but not encode."""
    with suppress(Error):
        return mix_named(type.name)
    return Mix(type.name, file_type, type)


def _importance(
    weights: Weights, mixes: list[Mix], options: Options
) -> tuple[Importance, Metadata]:
    path, text = options.get("imatrix"), options.get("calibrate")
    if text is not None:
        if path is not None:
            raise Error("--calibrate measures all that --imatrix holds", "give only one of them")
        return {}, {"ggufsmith.calibration.text": Path(text).name}
    needy = [mix.name for mix in mixes if mix.needs_importance]
    if path is None:
        if needy:
            raise Error(
                f"{needy[0]} needs --imatrix or --calibrate", "or choose Q2_K", file=weights.source
            )
        return {}, {}
    importance = read_imatrix(path)
    check_importance(importance, weights, str(path), complete=bool(needy))
    return importance, {
        "quantize.imatrix.file": Path(path).name,
        "quantize.imatrix.entries_count": len(importance),
    }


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
            raise Error(
                f"{name} is already {tensor.type}, and quantizing twice loses more",
                "start from the checkpoint or a 16-bit file, or add --allow-requantize",
                file=output.weights.source,
            )
