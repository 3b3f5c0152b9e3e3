"""One planned file: its path, its keys, and the type of each tensor."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from ggufsmith.calibrate.allocation import Losses, allocate
from ggufsmith.calibrate.imatrix import Importance
from ggufsmith.container import F32, FileLayout, Metadata, Tensor, TensorType, Weights, scalar
from ggufsmith.container.types import IQ2_S, MXFP4
from ggufsmith.errors import Error
from ggufsmith.files import StrPath, refusing_os_errors
from ggufsmith.quant.fingerprint import CALIBRATION_TEXT
from ggufsmith.quant.mixes import MIXES, Mix, TypeChoice, choose_types, mix_named, quantizable

QUANTIZATION_VERSION = 2
_UNKNOWN_FILE_TYPE = 1024  # llama.cpp's "guessed"


@dataclass(frozen=True)
class SizeLimit:
    """The most bytes of a file, or of all its shards. A subclass counts other bytes."""

    most_bytes: int

    def for_model(self, weights: Weights) -> Self:
        return self

    def bytes_as(self, tensor: Tensor, type: TensorType) -> int:
        return tensor.bytes_as(type)

    def used_by(self, output: "Output") -> int:
        return output.size

    def refusal(self, smallest: "Output") -> Error:
        return Error(
            f"its smallest file has {smallest.size:,} bytes, more than {self.most_bytes:,}",
            "allow a larger --size" + smallest.or_calibrate,
            file=smallest.weights.source,
        )

    def review(self, output: "Output") -> None:
        """Warns of what the user might not expect."""


@dataclass(frozen=True)
class Output:
    """What `on_plan` is given. Of its members, `paths`, `size` and `types` are public."""

    path: Path
    weights: Weights
    mix: Mix
    choices: dict[str, TypeChoice]
    importance: Importance = field(default_factory=dict)
    keys: Metadata = field(default_factory=dict)  # that say how it was quantized
    shard_bytes: int | None = None  # the most that one file may have
    limit: SizeLimit | None = None  # where that chooses the types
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
        size = sum(t.bytes_as(self.choices[t.name].type) for t in tensors)
        return 8 * size / sum(t.rows * t.width for t in tensors)

    @property
    def or_calibrate(self) -> str:
        """The end of a way out, unless the smallest types are allowed already."""
        guided = self.importance or CALIBRATION_TEXT in self.keys
        free = (t for t in self.weights.tensors.values() if t.name not in self.pinned)
        could_help = not guided and any(map(quantizable, free))
        return ", or add --calibrate, which can use smaller types" * could_help

    def fitted(self, losses: Losses) -> "Output":
        """With the types that lose the least within its limit, if it has one."""
        if (limit := self.limit) is None:
            return self
        free = {name: by_type for name, by_type in losses.items() if name not in self.pinned}
        current = {name: self.choices[name].type for name in free}
        best_within = partial(allocate, self.weights, free, current, bytes_as=limit.bytes_as)
        used = limit.used_by(self)
        growth = limit.most_bytes - used
        while True:
            types = best_within(growth)
            choices = self.choices | {name: TypeChoice(type, type) for name, type in types.items()}
            commonest = _mix_of(_commonest(self.weights, choices), self.mix.file_type)
            output = replace(self, choices=choices, mix=replace(commonest, name=self.mix.name))
            excess = limit.used_by(output) - limit.most_bytes
            if excess <= 0:
                return output
            if types == best_within(-used):
                raise limit.refusal(output)
            growth -= excess  # more shards have more headers


def _commonest(weights: Weights, choices: dict[str, TypeChoice]) -> TensorType:
    shares: Counter[TensorType] = Counter()
    for name, choice in choices.items():
        shares[choice.type] += weights.tensors[name].rows * weights.tensors[name].width
    return shares.most_common(1)[0][0]


def _mix_of(type: TensorType, file_type: int) -> Mix:
    """`file_type` serves for a type that we can copy but not encode."""
    if type in (MXFP4, IQ2_S):  # the mixes of these names are mostly of other types
        return Mix(type.name, mix_named("IQ2_M" if type == IQ2_S else "MXFP4_MOE").file_type, type)
    with suppress(Error):
        return mix_named(type.name)
    return Mix(type.name, file_type, type)


def is_folder(output: StrPath | None, files: int) -> bool:
    """Whether so many files go into `output`, which is otherwise the one file's own name."""
    target = Path(output or ".")
    with refusing_os_errors(target, "write"):
        holds_them = target.is_dir() or files > 1 or str(output).endswith("/")
    if holds_them and target.is_file():
        raise Error("is a file", "name a folder to write into", file=target)
    return holds_them


def lossless_types(weights: Weights) -> tuple[Mix, dict[str, TypeChoice]]:
    """Each matrix keeps its type, and a file that has no mix yet is named for the commonest."""
    types = {
        name: F32 if choice.type == F32 else weights.tensors[name].type
        for name, choice in choose_types(weights, mix_named("F16")).items()
    }
    choices = {name: TypeChoice(type, type) for name, type in types.items()}
    commonest = _commonest(weights, choices)
    file_type = scalar(weights, "general.file_type", int)
    if commonest.quantized and file_type is not None:
        named = (mix.name for mix in MIXES if mix.file_type == file_type)
        mix = Mix(next(named, commonest.name), file_type, commonest)
    else:
        mix = _mix_of(commonest, _UNKNOWN_FILE_TYPE)
    return mix, choices
