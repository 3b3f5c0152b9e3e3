"""The options that `convert` and `quantize` share."""

from collections.abc import Callable, Sequence
from typing import TypedDict

# Called with the name of a stage of the work, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]


class Options(TypedDict, total=False):
    type: str | Sequence[str] | None  # llama.cpp's names; by default nothing is lost
    force: bool  # overwrite existing files
    threads: int | None
    progress: Progress | None
