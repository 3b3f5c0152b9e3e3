"""Which of a checkpoint's files hold its weights, on disk or on the Hub, and reading them all."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.pickles import read_pickled
from ggufsmith.checkpoint.safetensors import read_safetensors
from ggufsmith.container import ByteSource, SourceFile, Tensor
from ggufsmith.errors import Error, Problems, listed, warn
from ggufsmith.files import optional_json, read_json, refusing_os_errors

# Repos often hold the same weights in several forms. The first one found counts, in the order
# that transformers has.
_MODEL_FORMS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MLX_ADAPTER = "adapters.safetensors"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", MLX_ADAPTER)
MOST_SHARDS = 4096

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5,6})(\.safetensors|\.bin)")
_OTHER_FORMS = {  # what each is, and the way out
    r"consolidated.*\.safetensors": (
        "Mistral's own format",
        "use a copy that has config.json and model.safetensors, as most of Mistral's repos do",
    ),
    r"consolidated\.\d+\.pth|params\.json": (
        "Meta's own format",
        "use the repo whose name ends in -hf, or any copy that has config.json",
    ),
    r"tf_model.*\.h5|flax_model.*\.msgpack": (
        "TensorFlow or Flax weights",
        "save them from PyTorch",
    ),
    r".*\.distcp|zero_to_fp32\.py": ("a trainer's partitions", "gather them with its own script"),
    r".*\.gguf": ("GGUF files, which need no converting", "name one of them instead"),
}


def names_in(folder: Path) -> set[str]:
    with refusing_os_errors(folder, "read"):
        return {path.name for path in folder.iterdir()}


def model_files(folder: Path, names: Collection[str]) -> list[str]:
    """Those of the full model, or none. Of `names`, only the JSON need be in `folder` yet."""
    if form := _first_form(folder, names):
        return sorted(set(_read_index(folder / form).values())) if is_index(form) else [form]
    # A variant such as model.fp16.safetensors, or shards whose index was lost.
    for kind in (r"(?!adapter|consolidated|\d+_adapters).*\.safetensors", r"pytorch_model.*\.bin"):
        sets = {_first_of_set(name) for name in names if re.fullmatch(kind, name)}
        if len(sets) == 1:
            return _siblings(sets.pop())
    return []


def is_index(name: str) -> bool:
    return name.endswith((".safetensors.index.json", "pytorch_model.bin.index.json"))


def adapter_files(names: Collection[str]) -> list[str]:
    return [name for name in ADAPTER_FILES if name in names][:1]


def read_model_files(folder: Path, remote: Mapping[str, ByteSource] = {}) -> dict[str, Tensor]:
    """Every header is read, and every fault reported, before any of them stops the work.

    `remote` has the files that belong in `folder`, and are read from elsewhere.
    """
    names = names_in(folder) | remote.keys()
    form, files = _first_form(folder, names), model_files(folder, names)
    if not files:
        raise Error(*_why_no_weights(names), file=folder)
    if missing := [name for name in files if not (name in remote or (folder / name).exists())]:
        cause, way_out = f"{listed(missing)} is missing", "download the whole model"
        if form not in ("", *_MODEL_FORMS):
            way_out += ", or correct transformers_weights in config.json"
        raise Error(cause, way_out, file=folder)
    if form in _MODEL_FORMS and f"{form}.index.json" in names and any(map(_SHARD.fullmatch, names)):
        warn(f"{folder}: has both {form} and shards; like transformers, using {form}")
    homes = _read_index(folder / form) if is_index(form) else {}
    tensors: dict[str, Tensor] = {}
    problems = Problems()
    for file in files:
        with problems:
            for name, tensor in read_tensors(remote.get(file, folder / file)).items():
                if name in tensors and name not in homes:
                    raise Error(
                        f"{name} is in another shard too", "save it again", file=folder / file
                    )
                if name not in tensors or homes[name] == file:
                    tensors[name] = tensor
    problems.raise_any()
    return tensors


def read_tensors(source: Path | ByteSource) -> dict[str, Tensor]:
    file = SourceFile(source) if isinstance(source, Path) else source
    path = file.path
    tensors = read_safetensors(file) if path.suffix == ".safetensors" else read_pickled(file)
    if file.is_remote:  # where the hash tells whether it is whole
        return tensors
    if blank := [name for name, tensor in tensors.items() if _looks_blank(name, tensor)]:
        warn(
            f"{path}: {listed(blank, 2)} seem to be all zeros; unless the model was made so, "
            "its download or its saving did not finish"
        )
    return tensors


def _looks_blank(name: str, tensor: Tensor) -> bool:
    """Download managers give a file its full size first, and fill it in later."""
    is_matrix = len(tensor.shape) == 2 and 0 not in tensor.shape
    if not is_matrix or not name.endswith(".weight") or "lora_" in name or tensor.rows < 16:
        return False
    rows = (tensor.rows * eighths // 8 for eighths in (1, 3, 5, 7))
    return not any(tensor.read(row, row + 1).any() for row in rows)


def _first_form(folder: Path, names: Collection[str]) -> str:
    """config.json may name the file. A fault in the rest of it is reported where it is read."""
    path, named = folder / "config.json", None
    with suppress(Error):
        named = optional_json(path).get("transformers_weights")
    if named is None:
        return next((form for form in _MODEL_FORMS if form in names), "")
    fits = isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json"))
    if not (fits and _stays_inside(named)):
        cause = f"transformers_weights is {named!r:.80}, which is no safetensors file in its folder"
        raise Error(cause, "name the weights there, or delete that setting", file=path)
    return str(named)


def _read_index(path: Path) -> dict[str, str]:
    """Tensor name -> file name."""
    homes = Config(str(path), read_json(path)).typed("weight_map", {"*": str}) or {}
    shards = set(homes.values())
    if not 1 <= len(shards) <= MOST_SHARDS:
        raise Error(f"its weight_map names {len(shards)} files", "download it again", file=path)
    for shard in shards:
        if not _stays_inside(shard):
            raise Error(f"names {shard:.200}, outside its folder", "download it again", file=path)
    return homes


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    plain = 0 < len(name) < 200 and name.isprintable() and "\\" not in name
    return plain and not path.is_absolute() and ".." not in path.parts


def _first_of_set(name: str) -> str:
    shard = _SHARD.fullmatch(name)
    if not shard or int(shard[3]) > MOST_SHARDS:
        return name
    return f"{shard[1]}-00001-of-{shard[3]}{shard[4]}"


def _siblings(name: str) -> list[str]:
    """All the shards of the set that `name` belongs to, whether they are there or not."""
    shard = _SHARD.fullmatch(name)
    if not shard or int(shard[3]) > MOST_SHARDS:
        return [name]
    stem, _, count, suffix = shard.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]


def other_form(names: Collection[str]) -> tuple[str, str] | None:
    """The cause and the way out, if these files are a model in a form that is not read."""
    for pattern, (form, way_out) in _OTHER_FORMS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return f"holds {form}", way_out
    return None


def _why_no_weights(names: Collection[str]) -> tuple[str, str]:
    if found := sorted(n for n in names if n.endswith(".safetensors") and "consolidated" not in n):
        return f"cannot tell which of {listed(found)} are the model", "move the others away"
    lacking = "has no model.safetensors, pytorch_model.bin or index of shards"
    return other_form(names) or (lacking, "download the weights")
