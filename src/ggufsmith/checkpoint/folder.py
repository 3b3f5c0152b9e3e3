"""Opens a checkpoint: its config, and its tensors under their own names."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.hub import locate
from ggufsmith.checkpoint.safetensors import read_safetensors
from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error
from ggufsmith.files import StrPath, read_json


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user named it
    folder: Path
    config: Config
    tensors: dict[str, Tensor]

    @property
    def name(self) -> str:
        return Path(self.source).absolute().name


def open_checkpoint(source: StrPath, revision: str | None = None) -> Checkpoint:
    folder = locate(source, revision)
    config_path = folder / "config.json"
    if not config_path.exists():
        raise Error(f"{source}: has no config.json; name the folder that the model was saved in")
    config = Config(str(config_path), read_json(config_path))
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        tensors |= read_safetensors(path)
    return Checkpoint(str(source), folder, config, tensors)


def _weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise Error(f"{folder}: has no {single.name} or {index.name}; download the weights too")
    weight_map = Config(str(index), read_json(index)).section("weight_map").values
    shards = sorted({str(shard) for shard in weight_map.values()})
    for shard in shards:
        if Path(shard).name != shard:
            raise Error(f"{index}: names {shard}, outside its folder; download the model again")
    return [folder / shard for shard in shards]
