"""Rounds a whole tensor, which is one matrix or a stack of experts."""

from collections import Counter

import numpy as np

from ggufsmith.calibrate.curvature import Curvature
from ggufsmith.calibrate.products import each
from ggufsmith.calibrate.rounding import Rounder, picked
from ggufsmith.container import Bytes, TensorType

_SAMPLED_EXPERTS = 6  # that stand for a stack
# The held-out losses are of a sample, so a fit is given up only if it is worse by this much.
_MOST_HARM = 1.1


class TensorRounder:
    def __init__(self, curvatures: list[Curvature]) -> None:
        """Uses them up."""
        self._curvatures = curvatures
        weights = np.array([c.weight * c.usual.sum() for c in curvatures], float) + 1e-300
        # Experts are picked by their weight, and each stands for the weight of several.
        self._sampled = {
            index: times / _SAMPLED_EXPERTS * weights.sum() / weights[index]
            for index, times in Counter(picked(weights, _SAMPLED_EXPERTS)).items()
        }
        made = each(lambda index: Rounder(curvatures[index]), self._sampled)
        self._rounders = dict(zip(self._sampled, made, strict=True))

    def losses(self, types: list[TensorType]) -> dict[TensorType, float]:
        """The KL divergence that rounding the weights to each type would add."""
        found = each(lambda index: self._rounders[index].losses(types), self._sampled)
        shares = list(zip(self._sampled.values(), found, strict=True))
        return {type: sum(share * own[type] for share, own in shares) for type in types}

    def helps(self, type: TensorType) -> bool:
        """Whether feedback does as well on the held-out tokens as an importance matrix would."""
        found = each(lambda index: self._rounders[index].held_out_losses(type), self._sampled)
        fitted, unfitted = np.array(list(self._sampled.values())) @ np.array(found)
        return bool(fitted <= _MOST_HARM * unfitted)

    def encode(self, type: TensorType, fitted: bool) -> Bytes:
        def encoded(index: int) -> Bytes:
            if index not in self._rounders:
                self._rounders[index] = Rounder(self._curvatures[index])
            rounder = self._rounders[index]
            return rounder.encode(type) if fitted else rounder.encode_unfitted(type)

        return np.concatenate(each(encoded, range(len(self._curvatures))))
