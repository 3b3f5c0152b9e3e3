"""The job file: its keys, and the `Job` that each of its models becomes."""

import difflib
import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ggufsmith.calibrate import SELF
from ggufsmith.checkpoint.model_names import model_name, repo_id
from ggufsmith.convert.options import FIT, ConvertOptions
from ggufsmith.errors import Error, Problems
from ggufsmith.files import StrPath, check_path, expanded_path, read_text, real_path
from ggufsmith.jobs.names import default_name, is_name
from ggufsmith.machine import MOST_THREADS
from ggufsmith.quant.mixes import mix_named, tensor_type_named
from ggufsmith.quantities import byte_count
from ggufsmith.runtime.backends import cache_type_named

LOSSLESS = "lossless"  # the label of the one output of a job that names no type and no size
# The Hub's rules for an owner and for a repo.
_REPO_PART = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"(?!.*(?:--|\.\.|\.git$)){_REPO_PART}/{_REPO_PART}", re.ASCII)
_NEEDS = {
    "context": ("fit", 'add fit = "8GB", or another amount of memory'),
    "cache_type": ("fit", 'add fit = "8GB", or another amount of memory'),
    "drop_outputs": ("upload", 'add upload = "OWNER/{name}-GGUF"'),
}


def _several(value: Any) -> Any:
    """As on the command line, one value or a string with commas will do for a list."""
    items = str(value).split(",") if type(value) in (int, str) else value
    if not isinstance(items, list):
        return value
    return [str(item).strip() if type(item) in (int, str) else item for item in items]


Several = Annotated[list[str], BeforeValidator(_several)]
Count = Annotated[int, Field(ge=1)]
Size = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class JobSettings(BaseModel):
    """What may stand at the top of the file, or in a model's table. "" unsets a path."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, protected_namespaces=())

    output: str = "out"
    types: Several = []
    size: Several = []
    fit: Several = []
    context: Annotated[int, Field(ge=1, le=1 << 31)] | None = None
    cache_type: str = ""
    tensor_types: dict[str, str] = {}
    imatrix: str = ""
    calibrate: str = ""
    calibration_tokens: Count | None = None
    effort: Literal["normal", "high"] = "normal"
    strict: bool = False
    allow_requantize: bool = False
    split_max_size: Size = ""
    layout: Literal["stock", "native"] = "stock"
    lora: str = ""
    revision: str = ""
    backend: str = ""
    device: str = ""
    threads: Annotated[int, Field(ge=1, le=MOST_THREADS)] | None = None
    evaluation_text: str = ""
    evaluation_chunks: Count = 16
    stream: bool = False
    drop_downloads: bool = False
    force: bool = False
    upload: str = ""
    private: bool = False
    drop_outputs: bool = False


class Job(JobSettings):
    """One model. After `read_batch` it has a name, and its paths are absolute."""

    source: str
    name: str = ""

    @property
    def folder(self) -> Path:
        return Path(self.output, self.name)

    @property
    def labels(self) -> list[str]:
        """One for each output."""
        return [*self.types, *self.size, *(FIT + budget for budget in self.fit)] or [LOSSLESS]

    @property
    def runs_the_model(self) -> bool:
        return bool(self.calibrate or self.evaluation_text)

    @property
    def local_inputs(self) -> list[str]:
        source = str(found.place) if (found := model_name(self.source)) else self.source
        named = (source, self.lora, self.imatrix, self.calibrate, self.evaluation_text)
        return [name for name in named if Path(name).is_absolute()]

    def options(self, labels: list[str]) -> ConvertOptions:
        """For `convert`, to make these outputs."""
        fit = [budget for budget in self.fit if FIT + budget in labels]
        return {
            "type": [type for type in self.types if type in labels] or None,
            "size": [size for size in self.size if size in labels] or None,
            "fit": fit or None,
            "context": self.context if fit else None,
            "cache_type": self.cache_type if fit and self.cache_type else None,
            "tensor_types": self.tensor_types,
            "imatrix": self.imatrix or None,
            "calibrate": self.calibrate or None,
            "calibration_tokens": self.calibration_tokens,
            "effort": self.effort if self.calibrate else None,
            "strict": self.strict,
            "allow_requantize": self.allow_requantize,
            "split_max_size": self.split_max_size or None,
            "backend": self.backend or None,
            "device": self.device or None,
        }


class _JobFile(JobSettings):
    model: list[Job] = []
    workers: Count | None = None
    memory: Size = ""
    disk: Size = ""


@dataclass(frozen=True)
class BatchSpec:
    jobs: list[Job]
    output: Path  # where the report goes
    workers: int | None
    memory: int | None  # bytes, for all workers together
    disk: int | None  # bytes that this run may add
    force: bool = False  # for the report; a model's own holds only for its folder


def read_batch(jobs: StrPath | Mapping[str, Any], force: bool = False) -> BatchSpec:
    """Reports all the faults together. Relative paths start from the file's folder, or for a
    mapping from the current one."""
    path: StrPath
    if isinstance(jobs, Mapping):
        path, text, home, content = "the job", "", Path.cwd(), _as_toml_gives(jobs)
    else:
        path, text, home = jobs, read_text(jobs), Path(jobs).absolute().parent
        content = _parsed(text, path)
    try:
        file = _JobFile.model_validate(content)
    except ValidationError as error:
        problems = Problems()
        problems.errors += [_key_error(path, text, fault) for fault in error.errors()]
        problems.raise_any()
        raise
    if not file.model:
        raise Error("it names no model", 'add a [[model]] table with source = "..."', file=path)

    def completed(number: int, is_shared: bool = False) -> Job:
        own = file.model[number]
        return _completed(
            file, own, home, _Places(path, text, number, own.model_fields_set), is_shared
        )

    problems, found = Problems(), dict[int, Job]()
    for number in range(len(file.model)):
        with problems:
            found[number] = completed(number)
    users = Counter(str(job.folder).casefold() for job in found.values())
    models, repos = dict[str, Job](), dict[str, Job]()
    for number, job in found.items():
        with problems:
            job = completed(number, True) if users[str(job.folder).casefold()] > 1 else job
            job = job.model_copy(update={"force": job.force or force})
            if models.setdefault(str(job.folder).casefold(), job) is not job:
                cause = f"model {number + 1} is called {job.name}, as an earlier one is"
                raise Error(cause, 'give it a name = "..." of its own', file=path)
            if job.upload and repos.setdefault(job.upload.lower(), job) is not job:
                cause = f"model {number + 1} is uploaded to {job.upload}, as an earlier one is"
                raise Error(cause, "put {name} into upload", file=path)
    with problems:
        memory, disk = (
            byte_count(value, f"{_place(path, text, None, key)}: {key}") if value else None
            for key, value in (("memory", file.memory), ("disk", file.disk))
        )
    problems.raise_any()
    output = _path(home, file.output)
    return BatchSpec(list(models.values()), output, file.workers, memory, disk, file.force or force)


def _parsed(text: str, path: StrPath) -> dict[str, Any]:
    try:
        content = tomllib.loads(text)
        repr(content)  # which fails for an integer that is too long for any message to show
    except (ValueError, RecursionError) as error:
        way_out = "write a path with / or in 'single quotes'" if "\\" in text else "correct it"
        cause = str(error).partition("; use sys.")[0]
        raise Error(f"not valid TOML ({cause})", way_out, file=path) from error
    return content


def _as_toml_gives(value: Any) -> Any:
    """In Python, a path may be a `Path`, a list a tuple, and a key that is left out None."""
    if isinstance(value, Mapping):
        return {key: _as_toml_gives(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_toml_gives, value))
    return str(expanded_path(value).absolute()) if isinstance(value, os.PathLike) else value


@dataclass(frozen=True)
class _Places:
    """Where each of one model's settings was written."""

    path: StrPath
    text: str
    model: int
    own_keys: set[str]

    def of(self, key: str) -> str:
        at_top = key not in self.own_keys and key in JobSettings.model_fields
        return _place(self.path, self.text, None if at_top else self.model, key)


def _completed(file: _JobFile, own: Job, home: Path, places: _Places, is_shared: bool) -> Job:
    values = file.model_dump(include=set(JobSettings.model_fields))
    if own.types or own.size or own.fit:  # any of them replaces all
        values |= {"types": [], "size": [], "fit": []}
    if own.imatrix or own.calibrate:
        values |= {"imatrix": "", "calibrate": ""}
    if not own.source:
        raise Error("its source is empty", "name a folder or a repo", file=places.of("source"))
    values |= {"name": ""} | own.model_dump(exclude_unset=True)
    for key, value in values.items():
        try:
            values[key] = _checked(key, value, home) if value else value
        except Error as error:
            raise Error(error.cause, error.way_out, file=places.of(key)) from error
    values["output"] = values["output"] or str(home)
    values["name"] = values["name"] or default_name(
        values["lora"] or values["source"], Path(values["output"]), is_shared
    )
    if not is_name(values["name"]):
        cause = f"{values['name']!r:.60} cannot name a model's folder"
        way_out = 'give the model a name = "..." of letters, digits, dots and dashes'
        raise Error(cause, way_out, file=places.of("name"))
    try:
        values["upload"] = values["upload"] and _repo_to_upload_to(values)
    except Error as error:
        raise Error(error.cause, error.way_out, file=places.of("upload")) from error
    for key, (needed, way_out) in _NEEDS.items():
        if values[key] and not values[needed]:  # one from the top may be for other models
            if getattr(own, key) or not any(getattr(each, needed) for each in (file, *file.model)):
                raise Error(f"{key} means nothing without {needed}", way_out, file=places.of(key))
            values[key] = JobSettings.model_fields[key].default
    return Job(**values)


def _repo_to_upload_to(values: dict[str, Any]) -> str:
    repo = re.sub(r"^(https://)?(huggingface|hf)\.co/", "", values["upload"].strip())
    repo = repo.replace("{name}", values["name"])
    if not _REPO.fullmatch(repo):
        way_out = 'write "OWNER/{name}-GGUF", with a name of letters, digits, dots and dashes'
        raise Error(f"upload: {repo!r:.130} cannot name a repo", way_out)
    for name in (model_name(values["source"]), model_name(values["lora"])):
        if name and (name.repo or "").lower() == repo.lower():  # each upload would make it stale
            raise Error(f"upload: {repo} is the model's source", "upload to another repo")
    return repo


def _checked(key: str, value: Any, home: Path) -> Any:
    match key:
        case "types":
            return list(dict.fromkeys(mix_named(name).name for name in value))
        case "tensor_types":
            return {pattern: tensor_type_named(name).name for pattern, name in value.items()}
        case "cache_type":
            return cache_type_named(value).name.lower()
        case "size" | "fit":
            return list({byte_count(size, key): size for size in value}.values())
        case "split_max_size":
            return str(byte_count(value, key))
        case "name":
            check_path(value)
        case "source" | "lora" if (name := model_name(value, home)) and name.place != value:
            whole = value if name.tag or name.file else str(name.place)  # without :latest
            return whole if name.repo else str(_path(home, whole))
        case "source" | "lora" if not os.path.lexists(_path(home, value)) and repo_id(value):
            return repo_id(value)
        case "calibrate" if value == SELF:
            return value
        case "output" | "source" | "lora" | "imatrix" | "calibrate" | "evaluation_text":
            return str(_path(home, value))
    return value


def _path(home: Path, written: str) -> Path:
    if "\0" in written or len(written) > 4000 or any(len(p) > 255 for p in written.split("/")):
        raise Error(f"{written!r:.60} cannot be a path", "correct it")
    check_path(written)
    path = home / expanded_path(written)
    return real_path(path) if path.name == ".." else path


def _key_error(path: StrPath, text: str, fault: Any) -> Error:
    steps = fault["loc"]
    model = steps[1] if steps[0] == "model" and len(steps) > 2 else None
    key = str(steps[0 if model is None else 2])
    place = _place(path, text, model, key)
    if fault["type"] == "missing":
        return Error(f"it has no {key}", f'add {key} = "..."', file=place)
    if key == "model" and model is None:
        return Error("each model needs a table that starts with [[model]]", file=place)
    if fault["type"] != "extra_forbidden":
        return Error(f"{key}: {fault['msg'].lower()}, not {fault['input']!r:.40}", file=place)
    here, there = (_JobFile, Job) if model is None else (Job, _JobFile)
    if key in there.model_fields:
        where = "into a [[model]] table" if model is None else "above the first [[model]]"
        return Error(f"{key} does not belong here", f"move it {where}", file=place)
    near = difflib.get_close_matches(key.lower().replace("-", "_"), here.model_fields, 1, 0.5)
    way_out = f"did you mean {near[0]}?" if near else f"choose from {', '.join(here.model_fields)}"
    return Error(f"there is no key {key!r:.60}", way_out, file=place)


def _place(path: StrPath, text: str, model: int | None, key: str) -> str:
    """tomllib keeps no positions, so the line is looked for."""
    table, suffix = -1, "" if model is None else f", model {model + 1}"
    for number, line in enumerate(text.split("\n"), 1):
        starts = re.match(rf"\s*(\[*)\s*[\"']?{re.escape(key)}[\"']?\s*[=.\]]", line)
        if starts and (table == model if model is not None else table < 0 or starts[1]):
            return f"{path}, line {number}{suffix}"
        table += bool(re.match(r"\s*\[\[\s*model\s*]]", line))
    return f"{path}{suffix}"
