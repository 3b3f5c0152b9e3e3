"""What a batch remembers of one model between runs, in OUTPUT/.ggufsmith/NAME.json."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ggufsmith.errors import Error
from ggufsmith.files import refusing_os_errors
from ggufsmith.jobs.names import SIDE_FOLDER
from ggufsmith.jobs.spec import Job
from ggufsmith.outputs import atomic_write

VERSION = 1


class HashedFile(BaseModel):
    name: Annotated[str, Field(pattern=r"^[^/.\x00][^/\x00]*\.gguf$")]
    size: int
    sha256: str
    # Its times and inode when it was last hashed. While they stay, it is not read again.
    stamp: list[int] = []

    @classmethod
    def of(cls, path: Path) -> "HashedFile":
        with refusing_os_errors(path, "read"):
            stamp = _stamp(path)
        return cls(name=path.name, size=stamp[0], sha256=file_digest(path), stamp=stamp)

    def intact(self, folder: Path) -> bool:
        try:
            stamp = _stamp(folder / self.name)
        except OSError:
            return False
        if stamp != self.stamp and stamp[0] == self.size:
            self.stamp = stamp if file_digest(folder / self.name) == self.sha256 else []
        return stamp == self.stamp


class Quality(BaseModel):
    recipe: str  # a digest of the text, and of how much of it was scored
    figures: dict[str, int | float]


class OutputRecord(BaseModel):
    """One output: a file, or a set of shards."""

    recipe: str  # a digest of all that decides its bytes
    type: str
    files: list[HashedFile]
    quality: Quality | None = None
    fault: str = ""  # why its last evaluation failed
    memory: dict[int, int] | None = None  # the bytes that it takes to run, by context

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Description(BaseModel):
    """What the pages say of the model, which they can then do without its files."""

    recipe: str
    facts: dict[str, Any]  # fields of the manifest
    ollama_settings: str  # a Modelfile after its first line


class SentFile(BaseModel):
    sha256: str
    listed_as: str  # the Hub's own digest of it


class UploadRecord(BaseModel):
    private: bool = False  # when it was last seen
    files: dict[str, SentFile] = {}  # by name


class State(BaseModel):
    version: int = VERSION
    outputs: dict[str, OutputRecord] = {}  # by label
    claimed: list[str] = []  # the names of the outputs that a batch wrote, or is about to
    published: str = ""  # a digest of what the card and its companions describe
    pages: dict[str, str] = {}  # the SHA-256 of each of those, as it was written
    description: Description | None = None
    uploads: dict[str, UploadRecord] = {}  # by repo, in lower case


def side_file(job: Job, suffix: str) -> Path:
    return Path(job.output, SIDE_FOLDER, f"{job.name}.{suffix}")


def read_state(job: Job) -> State | None:
    """None if no batch has worked on this model. A damaged state remembers nothing."""
    path = side_file(job, "json")
    with refusing_os_errors(path, "read"):
        if not path.exists():
            return None
        data = path.read_bytes()
    with suppress(ValueError, ValidationError, TypeError, KeyError, RecursionError):
        content = json.loads(data)
        if content["version"] > VERSION:
            raise Error("a newer ggufsmith wrote this job state", "upgrade ggufsmith", file=path)
        return State.model_validate(content)
    return State()


def write_state(job: Job, state: State) -> None:
    with atomic_write(side_file(job, "json")) as file:
        file.write(state.model_dump_json(indent=2).encode())


@contextmanager
def locked(job: Job) -> Iterator[None]:
    """Waits while another run works on this model. A lock ends with its process."""
    path = side_file(job, "lock")
    with refusing_os_errors(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    with file:
        with suppress(OSError):  # without locks, two runs repeat work but each file stays whole
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with refusing_os_errors(path, "read"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
