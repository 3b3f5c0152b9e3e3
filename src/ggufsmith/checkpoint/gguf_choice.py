"""Chooses one model among the GGUF files of a repo or a folder, going by their names alone."""

import re
from collections.abc import Collection
from pathlib import Path

from ggufsmith.container import set_paths, whole_path
from ggufsmith.errors import Error, listed
from ggufsmith.quant.mixes import mix_named

_DEFAULT = "Q4_K_M"
# UD- marks Unsloth's own mixes.
_TYPE = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
# What llama.cpp loads beside a model: an image encoder, or a head that drafts tokens.
_DRAFT = r"(?:mtp|dflash|eagle3|dspark)-"
_COMPANION = re.compile(rf"mmproj|^{_DRAFT}", re.IGNORECASE)
_WEIGHTS = re.compile(r"[^/]*\.safetensors(\.index\.json)?|(pytorch|adapter)_model[^/]*\.bin.*")
_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.json|tokenizer\.model|vocab\.txt")


def is_checkpoint(names: Collection[str], weights: bool) -> bool:
    """Many repos of GGUF files have a config.json too. Without `weights`, a tokenizer will do."""
    has_config = "config.json" in names or "adapter_config.json" in names
    kinds = [_WEIGHTS] if weights else [_WEIGHTS, _VOCABULARY]
    return has_config and any(kind.fullmatch(name) for kind in kinds for name in names)


def gguf_models(names: Collection[str]) -> list[str]:
    """One name for each model. Some repos have a model both whole and in shards."""
    models: dict[Path, str] = {}
    for name in sorted(filter(_is_model, names), key=lambda name: (len(name), name)):
        models.setdefault(whole_path(Path(name)), name)
    return sorted(models.values())


def tagged_model(names: Collection[str], tag: str, source: object) -> str | None:
    """The model that has this type, or these words in its name. With no tag, the default one."""
    models = gguf_models(names)
    found = models if not tag and len(models) == 1 else _matches(models, tag or _DEFAULT)
    found = [name for name in found if not re.search(_DRAFT, name)] or found
    if len(found) > 1:
        cause = f"has {len(found)} models that are {tag or _DEFAULT}"
        raise Error(cause, f"name one by its file: {listed(found, 12)}", file=source)
    return found[0] if found else None


def no_such_model(names: Collection[str], tag: str, source: object) -> Error:
    """Lists the models by their types, or by their files where a type would not tell."""
    models = gguf_models(names)
    types = [_type_of(name) for name in models]
    choices = [
        f":{type}" if type and types.count(type) == 1 else f"/{name}"
        for name, type in zip(models, types, strict=True)
    ]
    cause = f"has no {tag}" if tag else f"has several models, and none is {_DEFAULT}"
    if not models:
        return Error(f"{cause}, and no GGUF model at all", "check the name", file=source)
    return Error(cause, f"end its name with one of {listed(choices, 40)}", file=source)


def shards_of(name: str) -> list[str]:
    return [path.as_posix() for path in set_paths(Path(name))]


def is_gguf(name: str) -> bool:
    """Hidden files are not, nor is a name that would lead out of its folder."""
    plain = all(part and not part.startswith(".") for part in name.split("/"))
    return plain and name.lower().endswith(".gguf")


def _is_model(name: str) -> bool:
    last = name.rpartition("/")[2]
    # A model that was quantized with an importance matrix may say so in its name.
    is_imatrix = "imatrix" in last.lower() and "Q" not in _type_of(last)
    return is_gguf(name) and not is_imatrix and not _COMPANION.search(last)


def _matches(models: list[str], tag: str) -> list[str]:
    """A type must be the file's whole type: F16 is not BF16, and Q6_K is not Q6_K_L."""
    if not _TYPE.fullmatch(wanted := tag.upper()):
        words = re.compile(rf"(^|[-./_]){re.escape(tag)}($|[-./])", re.IGNORECASE)
        return [name for name in models if words.search(name)]
    types = {name: _type_of(name) for name in models}
    exact = [name for name in models if types[name] == wanted]
    if exact or wanted.startswith("UD-"):
        return exact
    return [name for name in models if _usual(types[name]) == _usual(wanted)]


def _type_of(name: str) -> str:
    """The last in its path, since model-F16-Q4_0.gguf was made from model-F16.gguf."""
    return str(["", *_TYPE.findall(name.upper())][-1])


def _usual(type: str) -> str:
    type = re.sub(r"^UD-|(?<=^F)P", "", type)
    try:
        return mix_named(type).name
    except Error:
        return type
