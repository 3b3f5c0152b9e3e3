"""Learns how the time of a decoding step grows with its rows.

A machine's speed drifts, and a step's time also depends on the lengths of its sequences. So a
Kalman filter keeps two things apart in the logarithm of the time: a level, which moves quickly,
and a slope between each two knots, which moves slowly. A slope of 0 means that more rows are free,
and one of 1 that the time is in proportion to them.
"""

import math

import numpy as np

MOST_ROWS = 128
_KNOTS = np.log([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, MOST_ROWS])
_MIDDLES = (_KNOTS[1:] + _KNOTS[:-1]) / 2
# [rows, 1 + slopes]: how much of the level and of each slope there is in a step of so many rows.
_TERMS = np.clip(np.log(np.arange(MOST_ROWS + 1).clip(1))[:, None], _KNOTS[:-1], _KNOTS[1:])
_TERMS = np.insert(_TERMS - _KNOTS[:-1], 0, 1, axis=1)

# Before any step, reading the weights is taken to cost as much as six rows. That is hopeful for
# most processors, so that longer steps get tried. Neighbouring slopes err alike.
_FIRST_SLOPES = 1 / (1 + 6 / np.exp(_MIDDLES))
_SLOPE_DOUBT = 0.25**2 * np.exp(-abs(_MIDDLES[:, None] - _MIDDLES) / 0.5)
_HOPE = 0.5  # standard deviations
_FIRST_SPEED = 2e10  # multiply-adds a second
_DRIFT = 0.02**2  # of the level, in a step
# The slopes go back towards the first ones by this share, every so many steps. A length that
# looked dear by accident is so tried again.
_FADING, _FADING_STEPS = 0.02, 32


class StepCosts:
    def __init__(self, work: float) -> None:
        """`work` is the multiply-adds for a token."""
        self._mean = np.array([math.log(work / _FIRST_SPEED), *_FIRST_SLOPES])
        self._covariance = np.zeros((len(self._mean),) * 2)
        self._covariance[0, 0], self._covariance[1:, 1:] = 100, _SLOPE_DOUBT
        self._noise = 0.05**2  # the variance of one timing
        self._steps, self._stalled = 0, False

    def seconds(self, rows: int) -> float:
        return math.exp(_TERMS[rows] @ self._mean)

    def hopes(self, least: int, most: int) -> list[float]:
        """The seconds for each number of rows from `least` to `most`, which never fall. What more
        rows add is put lower by its doubt, so that a length is tried until its cost is known."""
        terms = _TERMS[least : most + 1]
        added = terms - terms[0]
        doubts = np.sqrt(abs((added @ self._covariance * added).sum(1)))
        hoped = np.exp(terms @ self._mean - _HOPE * doubts)
        seconds: list[float] = np.maximum.accumulate(hoped).tolist()
        return seconds

    def observe(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if self._steps % _FADING_STEPS == 0:
            self._fade()
        terms, covariance = _TERMS[rows], self._covariance
        covariance[0, 0] += _DRIFT
        surprise = math.log(max(seconds, 1e-9)) - float(terms @ self._mean)
        shares = covariance @ terms
        expected = float(terms @ shares) + self._noise  # the variance of the surprise
        self._noise *= 0.97 + 0.03 * min(surprise**2 / expected, 9)
        self._noise = max(self._noise, 0.01**2)
        # Past three deviations, the machine has stalled or its load has changed, so the level
        # jumps. But a step that is too quick, after no stall, may also show a wrong slope.
        jump = surprise**2 - 9 * expected
        was_stalled, self._stalled = self._stalled, jump > 0 and surprise > 0
        if jump > 0:
            jump /= 1 if was_stalled or self._stalled else 9
            covariance[0, 0] += jump
            shares[0] += jump
            expected += jump
        self._mean += shares * (surprise / expected)
        covariance -= shares[:, None] * (shares / expected)

    def _fade(self) -> None:
        self._mean[1:] += _FADING * (_FIRST_SLOPES - self._mean[1:])
        self._covariance[1:] *= 1 - _FADING
        self._covariance[:, 1:] *= 1 - _FADING
        self._covariance[1:, 1:] += (1 - (1 - _FADING) ** 2) * _SLOPE_DOUBT
