"""One option for each item, so that the sizes fit a budget and the losses add up to the least."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_STEPS = 1 << 16


class Option(NamedTuple):
    size: int
    loss: float


def choose(items: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """The index of each item's option. Where nothing fits, that of its smallest.

    Dynamic programming, with the spare room in `_STEPS` steps. Sizes are rounded up to whole
    steps, so the choice always fits, and an item wastes at most one step.
    """
    least = [min(option.size for option in options) for options in items]
    ideal = [min(options, key=lambda option: (option.loss, option.size)) for options in items]
    if sum(option.size for option in ideal) <= budget:
        return [options.index(option) for options, option in zip(items, ideal, strict=True)]
    spare = max(0, budget - sum(least))
    step = spare // _STEPS + 1
    needs = [
        [-((smallest - option.size) // step) for option in options]
        for options, smallest in zip(items, least, strict=True)
    ]
    room = spare // step
    best = np.zeros(room + 1)  # the least loss of the items so far, within each number of steps
    picks = np.empty((len(items), room + 1), np.uint8)
    for i, options in enumerate(items):
        losses = np.full((len(options), room + 1), np.inf)
        for row, option, need in zip(losses, options, needs[i], strict=True):
            row[need:] = best[: max(0, room + 1 - need)] + option.loss
        best, picks[i] = losses.min(0), losses.argmin(0)
    chosen = []
    for i in reversed(range(len(items))):
        chosen.append(int(picks[i, room]))
        room -= needs[i][chosen[-1]]
    return chosen[::-1]
