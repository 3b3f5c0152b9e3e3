"""One completion's guesses for one step, each of which counts only if those before it are right."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ggufsmith.container import Floats
from ggufsmith.runtime.rehearsal import Rehearsal
from ggufsmith.runtime.speculation.lookup import Lookup
from ggufsmith.runtime.speculation.odds import Odds

_HOPELESS = 0.05  # a chance that no row is cheap enough for
_SUREST = 0.995  # that a draft model's probability is taken for


class Guesser(NamedTuple):
    """What lasts from one step of a completion to the next."""

    lookup: Lookup
    lookup_odds: Odds
    draft_odds: Odds


class GuessChain:
    def __init__(self, guesser: Guesser, rehearsal: Rehearsal, most: int) -> None:
        self.guesser, self.tokens = guesser, rehearsal.guesses
        self.chances: list[float] = []  # for each guess, that all up to it are right
        self._rehearsal, self._most = rehearsal, most
        self._claims: list[tuple[Odds, float] | None] = []  # None for what a grammar forces

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1

    @property
    def is_open(self) -> bool:
        has_room = len(self.tokens) < self._most and not self._rehearsal.is_over
        return has_room and self.chance > _HOPELESS

    def extend_for_free(self, least: float) -> None:
        """By what a grammar forces, and by what lookup finds with at least this chance."""
        rehearsal, odds = self._rehearsal, self.guesser.lookup_odds
        while self.is_open:
            if (forced := rehearsal.forced()) is not None:
                self._append(forced, None)
                continue
            found = self.guesser.lookup.guess(self.tokens)
            if not found or odds.chance(found[1]) < least or not rehearsal.allows(found[0]):
                return
            self._append(found[0], (odds, found[1]))

    def extend_by(self, logits: Floats) -> float | None:
        """By a draft model's choice. Returns the log-odds that it claims, if it has one."""
        if not (picked := self._rehearsal.pick(logits)):
            return None
        probability = min(max(picked[1], 1 - _SUREST), _SUREST)
        claimed = math.log(probability / (1 - probability))
        self._append(picked[0], (self.guesser.draft_odds, claimed))
        return claimed

    def learn(self, written: Sequence[int]) -> None:
        """The tokens of the step also judge a guess that was not worth a row."""
        for guess, claim, token in zip(self.tokens, self._claims, written, strict=False):
            if claim:
                claim[0].learn(claim[1], guess == token)

    def _append(self, token: int, claim: tuple[Odds, float] | None) -> None:
        self.chances.append(self.chance * (claim[0].chance(claim[1]) if claim else 1))
        self._claims.append(claim)
        self._rehearsal.push(token)
