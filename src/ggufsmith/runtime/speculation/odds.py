"""Corrects what a source of guesses claims for them, by how many have been right."""

import math

_LOWEST, _HIGHEST = -8, 4  # of the correction, so that it can come back soon
# How far one guess moves it: a text's follows a change of subject, and a model's follows its texts.
_TEXT_STEP, _MODEL_STEP = 0.2, 0.02


class Odds:
    """A model's, or those of one text, which start from its model's."""

    def __init__(self, model: "Odds | None" = None) -> None:
        self._model = model
        self._correction: float = model._correction if model else 0

    def chance(self, claimed: float) -> float:
        """For a guess with these log-odds."""
        return 0.5 + 0.5 * math.tanh(0.5 * (claimed + self._correction))

    def learn(self, claimed: float, was_right: bool) -> None:
        step = _TEXT_STEP if self._model else _MODEL_STEP
        moved = self._correction + step * (was_right - self.chance(claimed))
        self._correction = min(max(moved, _LOWEST), _HIGHEST)
        if self._model:
            self._model.learn(claimed, was_right)
