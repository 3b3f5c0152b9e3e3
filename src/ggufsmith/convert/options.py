"""The options that `convert` and `quantize` share, as they are given and as they are parsed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypedDict

from ggufsmith.calibrate import OWN_TEXT
from ggufsmith.container import TensorType
from ggufsmith.convert.output import Output, SizeLimit
from ggufsmith.errors import Error, refuse_unknown_keywords
from ggufsmith.files import StrPath
from ggufsmith.machine import thread_count
from ggufsmith.progress import Progress
from ggufsmith.quant.mixes import Mix, mix_named, tensor_type_named
from ggufsmith.quantities import byte_count

FIT = "fit-"  # before a budget, in the label of the output that must run in it


class ConvertOptions(TypedDict, total=False):
    type: str | Sequence[str] | None  # llama.cpp's names; by default nothing is lost
    size: int | str | Sequence[int | str] | None  # of a file: bytes, or "4.5GB"
    fit: int | str | Sequence[int | str] | None  # the memory that a file must run in
    context: int | None  # with `fit`: the tokens to leave room for; by default 4096
    cache_type: str | None  # with `fit`: "f16" or "q8_0"
    tensor_types: Mapping[str, str] | None  # {"blk.0.ffn_*": "Q8_0"}; the first match counts
    imatrix: StrPath | None
    calibrate: StrPath | None  # a text file, or "self"
    calibration_tokens: int | None
    effort: str | None  # of calibration: "normal" or "high"
    backend: str | None  # with `device`, where calibration runs the model
    device: str | None
    strict: bool  # refuse where a row length would force a larger type
    allow_requantize: bool
    split_max_size: int | str | None  # bytes, or such as "50GB": write shards no larger
    dry_run: bool  # plan and check, and write nothing
    force: bool  # overwrite existing files
    threads: int | None
    progress: Progress | None
    on_plan: Callable[[Output], None] | None  # sees each output before anything is written


class Targets(NamedTuple):
    """The files that are asked for. No model is needed, so a typo costs no download."""

    mixes: list[Mix]
    sizes: dict[str, SizeLimit]  # by the name of the file's type: "4GB", or "fit-8GB"
    overrides: dict[str, TensorType]  # by pattern
    shard_bytes: int | None

    @classmethod
    def of(cls, options: ConvertOptions) -> Self:
        refuse_unknown_keywords(options, ConvertOptions.__optional_keys__)
        thread_count(options.get("threads"))
        if (effort := options.get("effort")) not in (None, *OWN_TEXT):
            raise Error(f"there is no effort {effort!r:.40}", f"choose {' or '.join(OWN_TEXT)}")
        if effort == "high" and options.get("calibrate") is None:
            raise Error("--effort is that of calibration", "add --calibrate, with a text or `self`")
        mixes = list(dict.fromkeys(map(mix_named, _listed(options.get("type")))))
        sizes = {
            size: SizeLimit(byte_count(size, "--size")) for size in _listed(options.get("size"))
        }
        sizes |= _memory_limits(options)
        patterns, limit = options.get("tensor_types") or {}, options.get("split_max_size")
        return cls(
            mixes,
            sizes,
            {pattern: tensor_type_named(type) for pattern, type in patterns.items()},
            None if limit is None else byte_count(limit, "--split-max-size"),
        )

    @property
    def is_one_file(self) -> bool:
        return len(self.mixes) + len(self.sizes) <= 1 and self.shard_bytes is None


def _memory_limits(options: ConvertOptions) -> dict[str, SizeLimit]:
    context, cache_type = options.get("context"), options.get("cache_type")
    if not (budgets := _listed(options.get("fit"))):
        if context is not None or cache_type is not None:
            raise Error("--context and --cache-type describe a run", "add --fit, such as --fit 8GB")
        return {}
    from ggufsmith.convert.fitting import MemoryLimit  # which imports the runtime

    return {FIT + each: MemoryLimit.of(each, context, cache_type) for each in budgets}


def _listed(asked: object) -> list[str]:
    """One, several with commas between them, or a list."""
    if isinstance(asked, Iterable) and not isinstance(asked, str):
        return [str(item).strip() for item in asked]
    return [] if asked in (None, "") else _listed(str(asked).split(","))
