"""Opens the weights that a cached repo lacks on the Hub, and starts again if they come garbled."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ggufsmith.checkpoint.digests import kept_listing
from ggufsmith.checkpoint.hub import Listing, Origin, ask_for_listing, origin
from ggufsmith.checkpoint.remote.background import in_parallel
from ggufsmith.checkpoint.remote.copies import Copies, GarbledError
from ggufsmith.checkpoint.remote.ranges import Connections, RemoteFile, RemoteSource
from ggufsmith.checkpoint.remote.window import SlidingWindow
from ggufsmith.checkpoint.weight_files import model_files
from ggufsmith.container import ByteSource
from ggufsmith.errors import Error, TransientError, listed, warn
from ggufsmith.outputs import NameTakenError

Outcome = TypeVar("Outcome")

_PASSES = 3
_TRIES_AT_FIRST = 4  # with no network at all, the answer should not take minutes


class WeightStream:
    """Given to `open_checkpoint`, it stands in for downloading the weights. It serves one pass.

    With `for_plan`, nothing will be converted, so what the headers leave open is only sampled.
    """

    def __init__(self, for_plan: bool = False, copies: Copies | None = None) -> None:
        self.for_plan = for_plan
        self.window: SlidingWindow | None = None  # once files are open on the Hub
        self._copies, self._connections = copies or Copies(), Connections()

    def patiently(self, request: Callable[[], Outcome]) -> Outcome:
        return self._connections.retrier(request, tries=_TRIES_AT_FIRST)

    def weight_files(self, folder: Path) -> tuple[Origin, Listing]:
        """Those of the full model, at the commit that `folder` is of."""
        found = origin(folder)
        if found is None:
            raise ValueError(f"{folder} is not in the Hugging Face cache")
        listing = kept_listing(found.commit) or self.patiently(lambda: ask_for_listing(*found))[1]
        names = model_files(folder, [name for name in listing if "/" not in name])
        return found, {name: listing[name] for name in names if name in listing}

    def open(self, folder: Path) -> dict[str, ByteSource]:
        """Those that are not in `folder`, by name."""
        found, listing = self.weight_files(folder)
        names = [name for name in listing if not (folder / name).exists()]
        files = in_parallel(lambda n: RemoteFile(self._connections, found, n, listing[n]), names)
        if unhashed := [file.path.name for file in files if not file.digest]:
            warn(f"{found.repo}: the server has no hash of {listed(unhashed)} to check it against")
        window = self.window = SlidingWindow(files, self._copies)
        sources = in_parallel(lambda file: RemoteSource(file, partial(window.read, file)), files)
        return dict(zip(names, sources, strict=True))

    def close(self) -> None:
        self._connections.close()


def streaming(work: Callable[[WeightStream], Outcome], for_plan: bool = False) -> Outcome:
    """`work` must leave nothing behind when it raises, since it may be called again.

    A garbled byte may have reached the plan or any output, so all is done anew, and from then on a
    range counts only once it has arrived alike as many times as there have been passes.
    """
    copies, wrong_hashes = Copies(), set[str]()
    while True:
        with closing(WeightStream(for_plan, copies)) as stream:
            try:
                return work(stream)
            except GarbledError as error:
                if copies.needed == _PASSES or error.found in wrong_hashes:
                    raise
                wrong_hashes |= {error.found} - {""}
                file = error.file
            except Error as error:  # a garbled header or a NaN shows before the hash does
                if copies.needed == _PASSES or not _came_of_garbling(error, stream):
                    raise
                file = error.file
        warn(f"{file or 'the model'}: some of it arrived garbled; starting again, with more care")
        copies.needed += 1


def _came_of_garbling(error: Error, stream: WeightStream) -> bool:
    if any(isinstance(part, TransientError | NameTakenError) for part in error.parts or [error]):
        return False
    with suppress(Error):
        return bool(stream.window and stream.window.was_garbled())
    return False
