"""Brings a model's repo on the Hub level with its folder.

A file there is the batch's own while it has the bytes that the batch once had under that name. Only
such a file is ever replaced or deleted, and only the Hub's listing says that one has arrived.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggufsmith.errors import Error, listed, warn
from ggufsmith.files import refusing_os_errors
from ggufsmith.jobs.hub_repo import HubRepo
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import (
    HashedFile,
    OutputRecord,
    SentFile,
    State,
    UploadRecord,
    file_digest,
    write_state,
)
from ggufsmith.progress import Progress


class Upload:
    """Making one looks at the repo, and changes nothing there."""

    def __init__(self, job: Job, state: State) -> None:
        self._job, self._state, self._repo = job, state, HubRepo(job.upload)
        self._record = state.uploads.setdefault(job.upload.lower(), UploadRecord())
        self._look()

    def check_right_to_write(self) -> None:
        self._repo.check_right_to_write(exists=bool(self._there.commit))

    def check_names(self, stale: list[str], planned: Mapping[Path, int]) -> None:
        """Before the work. A file of just the planned size may turn out to be the same file."""
        kept = [self._state.outputs[label] for label in self._job.labels if label not in stale]
        names = [file.name for made in kept for file in made.files]
        for path, size in planned.items():
            there = self._there.files.get(path.name)
            if there and (path.name in self._record.files or there.size != size):
                names.append(path.name)
        self._refuse_foreign(names)

    def create_repo(self) -> None:
        """Before the work, since nothing else proves the right to. It stays private if it was."""
        if not self._there.commit:
            self._repo.create(self._job.private or self._record.private)
            self._look()

    def has(self, made: OutputRecord) -> bool:
        return all(self._has(file.name, file.sha256) for file in made.files)

    @property
    def is_complete(self) -> bool:
        """For a folder that is finished."""
        pages = [name for name in self._lacking_pages() if not self._is_foreign(name)]
        return all(map(self.has, self._outputs())) and not pages and not self._superseded()

    def send(self, progress: Progress) -> list[str]:
        """A commit for each output, and last one for the pages. Returns the names that it sent."""
        self._look()
        outputs = [made for made in self._outputs() if not self.has(made)]
        self._refuse_foreign([file.name for made in outputs for file in made.files])
        for made in outputs:
            if made.fault:
                cause = f"is not uploaded, since it failed its evaluation: {made.fault}"
                way_out = "take that type out of the job, or evaluate it again"
                raise Error(cause, way_out, file=self._job.folder / made.files[0].name)
        sent: list[str] = []
        done, total = 0, sum(made.size for made in outputs)
        for made in outputs:
            additions = {}
            for file in (file for file in made.files if not self._has(file.name, file.sha256)):
                progress(f"Uploading: {made.type}", done, total)
                additions[file.name] = self._send_file(file), file.sha256
                done += file.size
            self._look()  # that may have taken hours
            self._refuse_foreign(list(additions))
            sent += self._commit(additions, [], f"Upload {made.type}")
        return sent + self._send_pages()

    def drop_outputs(self) -> None:
        """Those that the Hub has just listed, and that are here unchanged."""
        for made in filter(self.has, self._outputs()):
            for file in made.files:
                path = self._job.folder / file.name
                if file.intact(self._job.folder):
                    with refusing_os_errors(path, "write"):
                        path.unlink()

    def _send_file(self, file: HashedFile) -> Any:
        path = self._job.folder / file.name
        if file.intact(self._job.folder):
            addition, sha256 = self._repo.addition(path)
            if sha256 == file.sha256:
                self._repo.send(addition)
                if file.intact(self._job.folder):
                    return addition
        file.stamp = []  # a disk's own faults change no time
        write_state(self._job, self._state)
        cause = "is not the file that the batch wrote, so it is not uploaded"
        raise Error(cause, "run this again, which makes it anew", file=path)

    def _send_pages(self) -> list[str]:
        additions = {}
        for name in self._lacking_pages():
            path = self._job.folder / name
            if self._is_foreign(name):
                warn(
                    f"{self._repo.name}: its {name} was written or edited there, so it stays; "
                    f"delete it there to have {path} uploaded"
                )
                continue
            with refusing_os_errors(path, "read"):
                data = path.read_bytes()
            if data.decode(errors="replace").encode() != data:
                raise Error("is not UTF-8, which the Hub needs", "save it as that", file=path)
            additions[name] = self._repo.addition(path, data)[0], hashlib.sha256(data).hexdigest()
        deletions = self._superseded()
        return self._commit(additions, deletions, "Describe the files")

    def _commit(
        self, additions: Mapping[str, tuple[Any, str]], deletions: list[str], message: str
    ) -> list[str]:
        """`additions` are by name, each with its SHA-256."""
        if additions or deletions:
            operations = [addition for addition, _ in additions.values()]
            self._repo.commit(operations, deletions, message, self._there.commit)
            self._look()
            write_state(self._job, self._state)
        if lacking := [name for name, (_, sha) in additions.items() if not self._has(name, sha)]:
            cause = f"it does not list {listed(lacking)} as uploaded, so nothing is deleted here"
            way_out = "check that its .gitignore allows them, and run this again"
            raise Error(cause, way_out, file=self._repo.name)
        return list(additions)

    def _look(self) -> None:
        """Notes as the batch's own each file there that is like the one here. That also covers a
        commit whose answer was lost, and a state that was deleted."""
        self._there = there = self._repo.contents()
        if there.commit:
            if self._job.private and not there.private:
                cause = "is a public repo, and the job asks for a private one"
                way_out = "make it private in its settings, or upload to another"
                raise Error(cause, way_out, file=self._repo.name)
            self._record.private = there.private
        folder = self._job.folder
        files = {file.name: file for made in self._state.outputs.values() for file in made.files}
        for name, sha256 in ({n: f.sha256 for n, f in files.items()} | self._pages()).items():
            found = there.files.get(name)
            if not found or self._is_own(name):
                continue
            is_known = name not in files or found.kind == "sha256" or files[name].intact(folder)
            if is_known and found.is_that_of(folder / name, sha256):
                self._record.files[name] = SentFile(sha256=sha256, listed_as=found.digest)

    def _outputs(self) -> list[OutputRecord]:
        return [self._state.outputs[label] for label in self._job.labels]

    def _pages(self) -> dict[str, str]:
        """The SHA-256 of each as it is now: a card that was edited here is uploaded so."""
        paths = (self._job.folder / name for name in self._state.pages)
        return {path.name: file_digest(path) for path in paths if path.is_file()}

    def _lacking_pages(self) -> list[str]:
        return [name for name, sha256 in self._pages().items() if not self._has(name, sha256)]

    def _superseded(self) -> list[str]:
        """Shards of an output that is now split otherwise, and pages that the folder has lost."""
        current = {file.name for made in self._state.outputs.values() for file in made.files}
        current.update(self._state.pages)
        return [name for name in self._record.files if name not in current and self._is_own(name)]

    def _is_own(self, name: str) -> bool:
        found, sent = self._there.files.get(name), self._record.files.get(name)
        return bool(found and sent and found.digest == sent.listed_as)

    def _is_foreign(self, name: str) -> bool:
        return name in self._there.files and not self._is_own(name)

    def _has(self, name: str, sha256: str) -> bool:
        return self._is_own(name) and self._record.files[name].sha256 == sha256

    def _refuse_foreign(self, names: list[str]) -> None:
        if foreign := sorted(filter(self._is_foreign, names)):
            cause = f"it already has {listed(foreign)}, which this batch did not upload"
            way_out = "delete or rename them there, or upload to another repo"
            raise Error(cause, way_out, file=self._repo.name)
