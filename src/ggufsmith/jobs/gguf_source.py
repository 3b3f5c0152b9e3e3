"""A job whose source is a GGUF file, which is quantized where a checkpoint is converted."""

from pathlib import Path

from ggufsmith.checkpoint.gguf_files import find_gguf
from ggufsmith.checkpoint.hub import Origin, origin
from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.container import set_paths
from ggufsmith.errors import Error
from ggufsmith.files import refusing_os_errors
from ggufsmith.inputs import file_version
from ggufsmith.jobs.spec import Job


def source_file(job: Job) -> Path | None:
    """Fetched now, since a plan needs its header. None for a checkpoint."""
    path = find_gguf(job.source, job.revision or None)
    if path and job.lora:
        cause = "is a GGUF file, and a job merges an adapter only into a checkpoint"
        raise Error(cause, "name the checkpoint as the source", file=job.source)
    if not path and (name := model_name(job.source)) and name.tag:
        way_out = f'write source = "{name.place}" and types = "{name.tag}"'
        raise Error("is a checkpoint, whose types a job lists apart", way_out, file=job.source)
    return path


def file_origin(path: Path) -> Origin | None:
    return next(filter(None, map(origin, path.parents)), None)


def file_state(path: Path) -> object:
    """What changes when the model does. A download's time differs from machine to machine."""
    if found := file_origin(path):
        return found, path.parent.name, path.name
    with refusing_os_errors(path, "read"):
        return [(shard.name, *file_version(shard.stat())) for shard in set_paths(path)]
