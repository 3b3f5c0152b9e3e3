"""llama.cpp's shards: NAME-00001-of-00003.gguf holds the keys, and each holds some tensors."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ggufsmith.container.values import scalar
from ggufsmith.container.weights import Metadata, Tensor, Weights
from ggufsmith.errors import Error, listed

NUMBER, COUNT, TENSOR_COUNT = "split.no", "split.count", "split.tensors.count"
MOST_SHARDS = 512  # each stays open, and a process may usually open 1024 files

_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def shard_paths(path: Path, count: int) -> list[Path]:
    """The files of a model called `path`, which is itself the only one if `count` is 1."""
    if count == 1:
        return [path]
    stem = path.name.removesuffix(".gguf")
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]


def whole_path(path: Path) -> Path:
    """What the model would be called if it were one file."""
    shard = _SHARD_NAME.fullmatch(path.name)
    return path.with_name(f"{shard[1]}.gguf") if shard else path


def set_paths(path: Path) -> list[Path]:
    """All the files of the model that `path` is one of, going by its name."""
    shard = _SHARD_NAME.fullmatch(path.name)
    return shard_paths(whole_path(path), int(shard[3])) if shard and int(shard[3]) > 1 else [path]


def shard_keys(number: int, count: int, tensor_count: int) -> Metadata:
    return {
        NUMBER: np.uint16(number),
        COUNT: np.uint16(count),
        TENSOR_COUNT: np.int32(tensor_count),
    }


def read_set(
    path: Path, read_file: Callable[[Path], Weights], exists: Callable[[Path], bool] = Path.exists
) -> Weights:
    """The model that `path` is all of, or a shard of. The keys that describe shards are dropped."""
    opened = read_file(path)
    shards = [opened]
    if (count := scalar(opened, COUNT, int) or 0) > 1:
        paths = set_paths(path)
        if len(paths) != count or path not in paths or count > MOST_SHARDS:
            raise Error(
                f"this is one of {count} shards, of at most {MOST_SHARDS}, and its name does not "
                "lead to the others",
                f"name them NAME-00001-of-{count:05}.gguf and so on",
                file=path,
            )
        if missing := [other.name for other in paths if not exists(other)]:
            raise Error(
                f"its shard {listed(missing)} is missing", "put it in the same folder", file=path
            )
        shards = [opened if other == path else read_file(other) for other in paths]
    metadata = {
        key: value
        for key, value in shards[0].metadata.items()
        if key not in (NUMBER, COUNT, TENSOR_COUNT)
    }
    return Weights(str(path), metadata, _joined(shards) if count > 1 else opened.tensors)


def _joined(shards: list[Weights]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    total = sum(len(shard.tensors) for shard in shards)
    for number, shard in enumerate(shards):
        found = [scalar(shard, key, int) for key in (NUMBER, COUNT, TENSOR_COUNT)]
        if found != [number, len(shards), total] or not tensors.keys().isdisjoint(shard.tensors):
            cause = f"does not fit the other shards as number {number + 1} of {len(shards)}"
            raise Error(cause, "download them all again, from one place", file=shard.source)
        tensors |= shard.tensors
    return tensors
