"""A window that moves once over a model's files on the Hub, and holds a bounded part of them.

The Hub has one hash for each file, so one pass fetches every chunk and hashes it in order. Reads
near the window's place are served from that pass. Any other read is a detour, with a request of
its own, and is held to the pass: if it lies ahead, when the pass gets there; if behind, by the
hash's state before and after its chunk. So every byte that was used is one that was hashed.
"""

import hashlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from ggufsmith.checkpoint.digests import RepoFile, new_hash
from ggufsmith.checkpoint.remote.background import in_background, in_parallel
from ggufsmith.checkpoint.remote.copies import Copies, GarbledError, checksum
from ggufsmith.checkpoint.remote.ranges import CONNECTIONS, RemoteFile
from ggufsmith.checkpoint.remote.retries import SECONDS_A_WAIT, StoppedError
from ggufsmith.container import Bytes
from ggufsmith.progress import Progress

if TYPE_CHECKING:
    from hashlib import _Hash

Outcome = TypeVar("Outcome")

CHUNK_BYTES = 1 << 23
PAGE_BYTES = 1 << 14  # the least that a detour fetches, which joins neighbouring small reads
# In chunks, and so 192 MiB in all. What lies behind serves slow threads, and tensors read twice.
AHEAD, BEHIND, ASIDE = 12, 6, 6


class _Chunk(NamedTuple):
    file: RemoteFile
    start: int
    stop: int


class _Detour(NamedTuple):
    """Bytes [start, stop) of a file, within one chunk."""

    chunk: int  # its index
    start: int
    stop: int


class _Found(BaseException):
    """Ends a read that was made only to see where it begins."""

    def __init__(self, place: int) -> None:
        self.place = place


class SlidingWindow:
    """A `Feed`, whose places are the chunks of all the files in turn."""

    def __init__(self, files: Sequence[RemoteFile], copies: Copies) -> None:
        starts = [range(0, file.size, CHUNK_BYTES) for file in files]
        self._chunks = [
            _Chunk(file, start, min(start + CHUNK_BYTES, file.size))
            for file, own in zip(files, starts, strict=True)
            for start in own
        ]
        self._first = dict(zip(files, accumulate(map(len, starts), initial=0), strict=False))
        self._copies = copies
        self._is_probing = False
        self._changed = threading.Condition()  # guards all that follows
        self._place = -1  # until the pass starts
        self._failure: BaseException | None = None
        self._held: dict[int, Bytes] = {}  # the last chunks hashed, oldest first
        self._states: list[tuple[_Hash, bytes]] = []  # before each hashed chunk; the digest after
        self._checked = 0  # chunks
        self._aside: dict[_Detour, Future[Bytes]] = {}  # by their last use
        self._to_check = defaultdict[int, list[tuple[_Detour, Future[bytes]]]](list)
        self._detours: dict[_Detour, int] = {}  # the checksum of each that arrived

    def read(self, file: RemoteFile, offset: int, count: int) -> Bytes:
        """Bytes that lie in the file."""
        data, done = np.empty(count, np.uint8), 0
        while done < count:
            index = self._first[file] + (offset + done) // CHUNK_BYTES
            if self._is_probing:
                raise _Found(index)
            part = self._from(index, offset + done, count - done)[: count - done]
            data[done : done + len(part)] = part
            done += len(part)
        return data

    def place_of(self, read: Callable[[], object]) -> int | None:
        self._is_probing = True
        try:
            read()
        except _Found as found:
            return found.place
        finally:
            self._is_probing = False
        return None

    @contextmanager
    def flowing(self) -> Iterator[None]:
        self.move_to(0)
        self._in_background(self._pass).add_done_callback(self._note_failure)
        try:
            yield
        finally:
            self._fail(StoppedError())

    def move_to(self, place: int) -> None:
        with self._changed:
            if place > self._place:
                self._place = place
                self._changed.notify_all()

    def finish(self, progress: Progress) -> None:
        self.move_to(len(self._chunks))
        first = self._checked
        while True:
            with self._changed:
                if self._wait(lambda: self._checked == len(self._chunks), briefly=True):
                    return
            sizes = [chunk.stop - chunk.start for chunk in self._chunks[first:]]
            progress("Checking", sum(sizes[: self._checked - first]), sum(sizes))

    def was_garbled(self) -> bool:
        """Whether what was read last arrives otherwise now, which would explain an error."""
        with self._changed:
            detours = list(self._detours.items())
            used = {d: found for d, found in detours if d.stop - d.start < CHUNK_BYTES // 2}
            used |= dict(detours[-ASIDE:])
            used |= {self._whole(i): checksum(data) for i, data in self._held.items()}
            self._held.clear()

        def again(detour: _Detour) -> int:
            file = self._chunks[detour.chunk].file
            return checksum(file.fetch(detour.start, detour.stop - detour.start))

        return in_parallel(again, list(used)) != list(used.values())

    def _pass(self) -> None:
        coming: deque[Future[Bytes]] = deque()

        for index, (file, start, stop) in enumerate(self._chunks):
            data = self._next_chunk(index, coming)
            if start == 0:
                state = new_hash(RepoFile(file.size, file.digest))
            before = state.copy()
            state.update(data.data)
            with self._changed:
                self._states.append((before, state.digest()))
                self._held[index] = data
                detours = self._to_check.pop(index, [])
                self._changed.notify_all()
            for detour, digest in detours:
                if self._result(digest) != _digest(
                    data[detour.start - start : detour.stop - start]
                ):
                    raise GarbledError(file.path)
            if stop == file.size and file.digest not in ("", state.hexdigest()):
                raise GarbledError(file.path, state.hexdigest())
            with self._changed:
                self._checked = index + 1
                self._changed.notify_all()

    def _next_chunk(self, index: int, coming: deque[Future[Bytes]]) -> Bytes:
        """The first of `coming`. Meanwhile it asks for as many more as there is room for."""

        def has_room() -> bool:
            last = min(self._place + AHEAD, index + CONNECTIONS, len(self._chunks))
            return index + len(coming) < last

        with self._changed:
            while self._wait(lambda: has_room() or bool(coming and coming[0].done())):
                if not has_room():
                    break
                while len(self._held) + len(coming) >= AHEAD + BEHIND:
                    del self._held[next(iter(self._held))]
                coming.append(self._fetch(self._whole(index + len(coming))))
        return coming.popleft().result()

    def _from(self, index: int, start: int, count: int) -> Bytes:
        """At least one byte, and no more than the chunk has, from byte `start` of its file on."""
        with self._changed:
            if self._place >= 0 and index == self._place + 1:  # a long read pulls the window along
                self.move_to(index)
            if self._place >= 0 and index < self._place + AHEAD:
                self._wait(lambda: index < len(self._states))
            if (data := self._held.get(index)) is not None:
                return data[start - self._chunks[index].start :]
            detour = self._detour_for(index, start, count)
            coming = self._begun(detour)
            if detour == self._whole(index) and self._follows_another(detour):
                for later in range(index + 1, min(index + 3, len(self._chunks))):
                    if later not in self._held:
                        self._begun(self._whole(later))
        return self._result(coming)[start - detour.start :]

    def _detour_for(self, index: int, start: int, count: int) -> _Detour:
        """Reads that follow each other fetch twice as much each time, up to whole chunks."""
        length = max(count, PAGE_BYTES)
        for other in self._aside:
            if other.chunk == index and other.start <= start < other.stop:
                return other
            if self._ends_at(other, index, start):
                length = max(length, 2 * (other.stop - other.start))
        if index < len(self._states):
            return self._whole(index)
        return _Detour(index, start, min(start + length, self._chunks[index].stop))

    def _ends_at(self, detour: _Detour, index: int, start: int) -> bool:
        return detour.stop == start and index - detour.chunk == (start % CHUNK_BYTES == 0)

    def _follows_another(self, detour: _Detour) -> bool:
        return any(self._ends_at(other, detour.chunk, detour.start) for other in self._aside)

    def _begun(self, detour: _Detour) -> Future[Bytes]:
        """Its bytes, on their way or here."""
        if coming := self._aside.pop(detour, None):
            self._aside[detour] = coming
            return coming
        digest: Future[bytes] = Future()
        if is_ahead := detour.chunk >= len(self._states):
            self._to_check[detour.chunk].append((detour, digest))

        def check(data: Bytes) -> None:
            with self._changed:
                self._detours[detour] = checksum(data)
            if is_ahead:
                digest.set_result(_digest(data))
                return
            before, after = self._states[detour.chunk]
            (state := before.copy()).update(data.data)
            if state.digest() != after:
                raise GarbledError(self._chunks[detour.chunk].file.path)

        coming = self._aside[detour] = self._fetch(detour, check)
        coming.add_done_callback(self._note_failure)
        while sum(max(d.stop - d.start, 4 * PAGE_BYTES) for d in self._aside) > ASIDE * CHUNK_BYTES:
            del self._aside[next(iter(self._aside))]
        return coming

    def _fetch(
        self, detour: _Detour, check: Callable[[Bytes], None] = lambda data: None
    ) -> Future[Bytes]:
        # Allocated here, since malloc keeps what was freed apart for each thread.
        data = np.empty(detour.stop - detour.start, np.uint8)

        def fetch() -> Bytes:
            check(self._copies.fill(self._chunks[detour.chunk].file, detour.start, data))
            return data

        return self._in_background(fetch)

    def _whole(self, index: int) -> _Detour:
        return _Detour(index, *self._chunks[index][1:])

    def _in_background(self, work: Callable[[], Outcome]) -> Future[Outcome]:
        future = in_background(work)
        future.add_done_callback(lambda _: self._fail(None))
        return future

    def _note_failure(self, future: Future[Outcome]) -> None:
        self._fail(future.exception())

    def _fail(self, error: BaseException | None) -> None:
        """Wakes all that wait. From the first error on, they raise it."""
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _wait(self, is_ready: Callable[[], bool], briefly: bool = False) -> bool:
        while not self._changed.wait_for(lambda: self._failure or is_ready(), SECONDS_A_WAIT):
            if briefly:
                break
        if self._failure:
            raise self._failure
        return is_ready()

    def _result(self, future: Future[Outcome]) -> Outcome:
        with self._changed:
            self._wait(future.done)
        return future.result()


def _digest(data: Bytes) -> bytes:
    return hashlib.sha256(data.data).digest()
