"""Decides each output's path, keys and tensor types, before any weight is read."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggufsmith.container.types import F32, TensorType
from ggufsmith.container.weights import Weights
from ggufsmith.container.writer import FileLayout
from ggufsmith.convert.options import Options
from ggufsmith.files import StrPath
from ggufsmith.quant.mixes import Choice, Mix, choose_types, mix_named

QUANTIZATION_VERSION = 2


@dataclass(frozen=True)
class Output:
    path: Path
    weights: Weights
    mix: Mix
    choices: dict[str, Choice]

    @cached_property
    def layout(self) -> FileLayout:
        metadata = self.weights.metadata | {
            "general.file_type": self.mix.file_type,
            "general.quantization_version": QUANTIZATION_VERSION,
        }
        tensors = self.weights.tensors.values()
        return FileLayout(metadata, [(t, self.choices[t.name].type) for t in tensors])


def plan(weights: Weights, name: str, output: StrPath | None, options: Options) -> list[Output]:
    """`output` is a file for one type, and a folder of NAME-TYPE.gguf files for several."""
    asked = options.get("type") or []
    names = asked.split(",") if isinstance(asked, str) else asked
    mixes = dict.fromkeys(mix_named(type_name.strip()) for type_name in names)
    recipes = [(mix, choose_types(weights, mix)) for mix in mixes] or [_lossless(weights)]
    target = Path(output or ".")
    is_folder = len(recipes) > 1 or target.is_dir() or str(output).endswith("/")
    return [
        Output(target / f"{name}-{mix.name}.gguf" if is_folder else target, weights, mix, choices)
        for mix, choices in recipes
    ]


def _lossless(weights: Weights) -> tuple[Mix, dict[str, Choice]]:
    """Each matrix keeps its type, and the commonest type names the file."""
    types = {
        name: F32 if choice.type == F32 else weights.tensors[name].type
        for name, choice in choose_types(weights, mix_named("F16")).items()
    }
    shares: Counter[TensorType] = Counter()
    for name, type in types.items():
        shares[type] += weights.tensors[name].rows * weights.tensors[name].width
    commonest = shares.most_common(1)[0][0]
    return mix_named(commonest.name), {name: Choice(type, type) for name, type in types.items()}
