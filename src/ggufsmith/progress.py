"""How long work tells its caller where it is."""

from collections.abc import Callable

# Called with the name of a phase of the work, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]
PhaseProgress = Callable[[int, int], None]  # the same, with the name already given


def unwatched(phase: str, done: int, total: int) -> None:
    """The `Progress` of work that nobody watches."""
