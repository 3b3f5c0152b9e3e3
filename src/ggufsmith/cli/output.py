"""Results go to standard output; progress and warnings go to standard error."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ggufsmith.errors import printable
from ggufsmith.files import json_text
from ggufsmith.progress import Progress, unwatched
from ggufsmith.quantities import human_bytes


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_notice(f"warning: {record.getMessage()}")


def print_notice(line: str) -> None:
    with suppress(OSError):  # a log that is full or gone must not stop the work
        print(line, file=sys.stderr, flush=True)


def print_json(report: Any) -> None:
    print(json_text(report))


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Aligned columns. Cells may come from a file, so control characters are spelled out."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def print_sizes(paths: Sequence[Path]) -> None:
    print_table([(path, human_bytes(path.stat().st_size)) for path in paths])


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar for each phase of the work, on a terminal; nothing in a log."""
    if not sys.stderr.isatty():
        yield unwatched
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    # The time left follows from the speed over a whole day, since a layer can take minutes.
    bars = rich.progress.Progress(
        console=console, transient=True, redirect_stdout=False, speed_estimate_period=86400
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def update(phase: str, done: int, total: int) -> None:
        if phase not in tasks:
            bars.start()  # only now, so that a download's own bars come first
            tasks[phase] = bars.add_task(phase)
        bars.update(tasks[phase], completed=done, total=total)

    try:
        yield update
    finally:
        bars.stop()
