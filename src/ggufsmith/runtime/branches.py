"""Where a recurrent sequence should keep snapshots: the places where other texts part from it."""

from collections.abc import Iterable
from itertools import islice

from ggufsmith.runtime.backends.snapshots import NEAREST
from ggufsmith.runtime.cache import shared_prefix
from ggufsmith.runtime.task import Task

# A chat's prompt ends by opening the answer, often with its reasoning, which the next turn's
# prompt leaves out. No template takes more tokens than this for it.
_OPENING = 16
_MOST_COMPARED = 8  # waiting tasks


def likely_branches(task: Task, start: int, seen: int, waiting: Iterable[Task]) -> list[int]:
    """For a task that goes on from `start`, and whose first `seen` tokens an earlier text had."""
    others = (shared_prefix(task.tokens, other.tokens) for other in islice(waiting, _MOST_COMPARED))
    last = len(task.tokens) - _OPENING
    branches = [start]
    for place in sorted(min(place, last) for place in {seen, last, *others}):
        if place >= branches[-1] + NEAREST:
            branches.append(place)
    return branches


def branches_off(task: Task, tokens: list[int], start: int) -> bool:
    """Whether the task is about to keep a snapshot that takes `tokens` well past `start`."""
    ahead = [place for place in task.branches if start + NEAREST <= place <= len(tokens)]
    return bool(ahead) and task.tokens[: ahead[0]] == tokens[: ahead[0]]
