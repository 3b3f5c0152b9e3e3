"""The options that choose the outputs, parsed. No model is needed, so a typo costs no download."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from ggufsmith.container.types import TensorType
from ggufsmith.convert.options import Options
from ggufsmith.errors import Error, refuse_unknown_keywords
from ggufsmith.machine import thread_count
from ggufsmith.quant.mixes import Mix, mix_named, tensor_type_named
from ggufsmith.quantities import byte_count


class Request(NamedTuple):
    mixes: list[Mix]
    sizes: dict[str, int]  # bytes, by the way in which the user wrote them
    overrides: dict[str, TensorType]  # by pattern
    shard_bytes: int | None

    @classmethod
    def of(cls, options: Options) -> Self:
        refuse_unknown_keywords(options, Options.__optional_keys__)
        thread_count(options.get("threads"))
        mixes = list(dict.fromkeys(map(mix_named, _listed(options.get("type")))))
        sizes = {size: byte_count(size, "--size") for size in _listed(options.get("size"))}
        if mixes and sizes:
            raise Error("--size chooses the types itself", "give either it or -t")
        patterns, limit = options.get("tensor_types") or {}, options.get("split_max_size")
        return cls(
            mixes,
            sizes,
            {pattern: tensor_type_named(type) for pattern, type in patterns.items()},
            None if limit is None else byte_count(limit, "--split-max-size"),
        )

    @property
    def is_one_file(self) -> bool:
        return len(self.mixes or self.sizes) <= 1 and self.shard_bytes is None


def _listed(asked: object) -> list[str]:
    """One, several with commas between them, or a list."""
    if isinstance(asked, Iterable) and not isinstance(asked, str):
        return [str(item).strip() for item in asked]
    return [] if asked in (None, "") else _listed(str(asked).split(","))
