"""A job's source: a checkpoint or a GGUF file, here or on the Hub, with any adapter."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from ggufsmith.checkpoint.digests import kept_listing
from ggufsmith.checkpoint.folder import Checkpoint, open_checkpoint, open_settings
from ggufsmith.checkpoint.gguf_choice import shards_of
from ggufsmith.checkpoint.gguf_files import find_gguf, require_gguf
from ggufsmith.checkpoint.hub import (
    Origin,
    ask_for_listing,
    file_sizes,
    locate_adapter,
    origin,
    snapshots_folder,
)
from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.checkpoint.remote.headers import read_remote_gguf
from ggufsmith.checkpoint.remote.streaming import WeightStream, streaming
from ggufsmith.checkpoint.view import as_outline, as_weights
from ggufsmith.container import Tensor, Weights, read_gguf, set_paths
from ggufsmith.convert.adapters import with_adapter
from ggufsmith.convert.api import convert, quantize_file
from ggufsmith.convert.options import ConvertOptions
from ggufsmith.convert.staleness import listing
from ggufsmith.errors import Error
from ggufsmith.files import refusing_os_errors
from ggufsmith.inputs import file_version
from ggufsmith.jobs.downloads import Download
from ggufsmith.jobs.spec import Job
from ggufsmith.progress import Progress

T = TypeVar("T")
# An evaluation reads the first row by row, and one of them again for each output.
_TABLES = ("token_embd.weight", "output.weight")
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class JobSource:
    """Finding one fetches a checkpoint's settings and an adapter, but no model's weights."""

    job: Job  # with a repo's revision pinned to a commit
    base: Checkpoint | Path  # a GGUF file may have yet to be fetched to its path
    adapter: Path | None  # one that is merged into GGUF tensors; any other is the checkpoint's

    @classmethod
    def of(cls, job: Job) -> Self:
        revision, name = job.revision or None, model_name(job.source)
        adapter = find_gguf(job.lora) if job.lora else None
        base: Checkpoint | Path
        if file := find_gguf(job.source, revision, fetch=False):
            base, adapter = file, adapter or (locate_adapter(job.lora) if job.lora else None)
            origins = [_file_origin(file)]
        elif name and name.tag:
            way_out = f'write source = "{name.place}" and types = "{name.tag}"'
            raise Error("is a checkpoint, whose types a job lists apart", way_out, file=job.source)
        else:
            with closing(WeightStream(for_plan=True)) as stream:
                lora = None if adapter else job.lora or None
                base = open_settings(job.source, revision, lora, stream if job.stream else None)
            origins = [origin(folder) for folder in (base.folder, base.adapter) if folder]
        for found in filter(None, origins):
            if name and name.repo == found.repo:
                job = job.model_copy(update={"revision": found.commit})
        return cls(job, base, adapter)

    @property
    def folders(self) -> list[Path]:
        base = self.base
        own = [base.parent] if isinstance(base, Path) else [base.folder, base.adapter]
        if self.adapter:
            own.append(self.adapter if self.adapter.is_dir() else self.adapter.parent)
        return list(filter(None, own))

    def version(self) -> object:
        """What changes when the model does."""
        base = self.base
        if isinstance(base, Path):
            own = _version_of(base, is_file=True)
        else:
            own = [_version_of(folder) for folder in (base.folder, base.adapter) if folder]
        return [own, _version_of(self.adapter, self.adapter.is_file())] if self.adapter else own

    @property
    def download(self) -> Download | None:
        """Where its weights are on the Hub, if they come from there."""
        if isinstance(self.base, Checkpoint):
            return Download(found) if (found := origin(self.base.folder)) else None
        if Path(self.job.source).is_absolute() or not (found := _file_origin(self.base)):
            return None
        first = self.base.relative_to(snapshots_folder(found.repo) / found.commit)
        return Download(found, tuple(shards_of(first.as_posix())))

    def outline(self) -> tuple[Weights, int]:
        """The model's shapes, and the bytes of its weights that are only on the Hub."""
        job, base, download = self.job, self.base, self.download
        if not download or download.is_here():
            return self._open(), 0
        if isinstance(base, Path):
            if job.stream:
                way_out = "replace it with drop_downloads = true, which deletes the file after use"
                raise Error("stream reads only checkpoints", way_out, file=job.source)
            listed = kept_listing(download.origin.commit) or ask_for_listing(*download.origin)[1]
            files = {name: listed[name] for name in download.files}
            weights = self._adapted(read_remote_gguf(download.origin, files))
            sizes = {name: file.size for name, file in files.items()}
        else:
            if job.stream and job.calibrate:
                cause = "calibrate reads the weights many times, and stream keeps none of them"
                way_out = "replace stream with drop_downloads = true, or calibrate with imatrix"
                raise Error(cause, way_out, file=job.source)
            weights, sizes = self._on_the_hub(base), file_sizes(*download.origin)
        lacking = sum(size for name, size in sizes.items() if not (download.folder / name).exists())
        # A mirror may give no sizes.
        return weights, lacking or weights.nbytes

    def write(self, options: ConvertOptions) -> list[Path]:
        job, lora = self.job, self.job.lora or None
        if isinstance(self.base, Path):
            path = require_gguf(job.source, job.revision or None)
            return quantize_file(path, job.name, f"{job.folder}/", options, lora)
        return convert(
            job.source,
            f"{job.folder}/",
            revision=job.revision or None,
            layout=job.layout,
            lora=lora,
            name=job.name,
            stream=self.is_streamed,
            **options,
        )

    def read(self, use: Callable[[Weights], T], progress: Progress) -> T:
        """For `use` to run the model a layer at a time. If that is streamed, the result comes only
        once all that was read has the Hub's hashes, and `use` may be called again until it does."""

        def attempt(stream: WeightStream) -> T:
            weights = self._open(stream)
            if not stream.window:
                return use(weights)
            with stream.window.flowing():
                held = {n: _in_memory(t) for n, t in weights.tensors.items() if n in _TABLES}
                result = use(replace(weights, tensors={**weights.tensors, **held}))
                stream.window.finish(progress)
            return result

        return streaming(attempt) if self.is_streamed else use(self._open())

    def held_bytes(self, weights: Weights) -> int:
        """What `read` keeps in memory."""
        return self.is_streamed * sum(t.nbytes for n, t in weights.tensors.items() if n in _TABLES)

    @property
    def is_streamed(self) -> bool:
        download = self.download
        return bool(self.job.stream and download and not download.is_here())

    def _on_the_hub(self, settings: Checkpoint) -> Weights:
        """A config may be wrong about the tensors' type, or about a tied head. So the headers are
        read where an upload's sizes or a merge depend on them, if the server gives ranges."""
        job = self.job
        if job.stream or job.upload or self.adapter:
            try:
                return streaming(self._open, for_plan=True)
            except Error:
                if job.stream:
                    raise
        return self._adapted(as_outline(replace(settings, given_name=job.name), job.layout))

    def _open(self, stream: WeightStream | None = None) -> Weights:
        job, revision = self.job, self.job.revision or None
        if isinstance(self.base, Path):
            return self._adapted(read_gguf(require_gguf(job.source, revision)))
        lora = None if self.adapter else job.lora or None
        checkpoint = open_checkpoint(job.source, revision, lora, stream)
        return self._adapted(as_weights(replace(checkpoint, given_name=job.name), job.layout))

    def _adapted(self, weights: Weights) -> Weights:
        """As `write` will have them: a checkpoint has the job's name, and a file its own."""
        job, rename = self.job, isinstance(self.base, Path)
        lora = job.lora if self.adapter else None
        return with_adapter(weights, job.name, lora, job.allow_requantize, rename)[0]


def _in_memory(tensor: Tensor) -> Tensor:
    stored = np.empty((tensor.rows, tensor.row_bytes), np.uint8)
    for start in range(0, tensor.rows, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, tensor.rows)
        stored[start:stop] = tensor.read(start, stop)
    return Tensor(tensor.name, tensor.shape, tensor.type, lambda start, stop: stored[start:stop])


def _file_origin(path: Path) -> Origin | None:
    return next(filter(None, map(origin, path.parents)), None)


def _version_of(path: Path, is_file: bool = False) -> object:
    """A download's time differs from machine to machine."""
    if not is_file:
        return origin(path) or listing(path)
    if found := _file_origin(path):
        return found, path.parent.name, path.name
    with refusing_os_errors(path, "read"):
        return [(shard.name, *file_version(shard.stat())) for shard in set_paths(path)]
