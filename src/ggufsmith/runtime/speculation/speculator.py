"""Chooses the guesses for a step: those that give the most tokens a second, which may be none.

The choice rests on timings, so it differs from run to run. The text does not: a completion picks
each token from the model's own logits as always, and a guess only has the next ones ready.
"""

from collections import deque
from collections.abc import Container, Mapping
from itertools import accumulate
from typing import NamedTuple

from ggufsmith.runtime.backends import Backend
from ggufsmith.runtime.speculation.chain import GuessChain, Guesser
from ggufsmith.runtime.speculation.costs import MOST_ROWS, StepCosts
from ggufsmith.runtime.speculation.draft_model import DraftModel
from ggufsmith.runtime.speculation.lookup import Lookup
from ggufsmith.runtime.speculation.odds import Odds
from ggufsmith.runtime.task import Task

MOST_GUESSES = 15  # of one sequence in a step
_MOST_IN_A_STEP = 32  # so that it is not much longer than the shortest part of a prompt
_PLAIN_PERIOD = 48  # steps, of which one has no guesses, so that the gain is measured
_TRUSTED = 0.8  # the chance from which lookup's guess saves asking the draft model
_LIKELY_GAIN = 0.25  # the share of decoding's time that reading a text must be able to win back
# A draft model that does not pay is tried again for a few steps, with this share of the time.
_TRIAL_SHARE, _TRIAL_STEPS = 0.02, 8


class _Selection(NamedTuple):
    counts: dict[Task, int]
    guesses: int  # in all
    rate: float  # tokens a second


class Speculator:
    """Only the thread whose turn it is may call it."""

    def __init__(self, backend: Backend, draft: DraftModel | None = None) -> None:
        self.draft = draft
        self.checked = self.accepted = 0  # guesses so far
        self._replays = backend.replays_after_wrong_guesses
        self._costs = StepCosts(backend.graph.work(0))
        self._odds = Odds(), Odds()  # lookup's, and the draft model's
        self._guessers: dict[Task, Guesser] = {}
        self._chains: dict[Task, GuessChain] = {}  # of this step
        # The log-odds of the draft model's latest guesses; at first, a doubtful and a sure one.
        self._claims = deque([0.0, 3.0], maxlen=24)
        self._trials, self._trial_seconds = _TRIAL_STEPS, 0.0
        self._steps = self._plain_step = 0  # all so far, and the last without guesses

    def propose(self, limits: Mapping[Task, int], most_rows: int) -> dict[Task, list[int]]:
        """For a step in which each of these tasks decodes, and may have so many guesses."""
        self._chains, rows = {}, len(limits)
        most_rows = min(most_rows, rows + _MOST_IN_A_STEP, MOST_ROWS)
        period = min(_PLAIN_PERIOD, 2 + self._steps // 4)  # shorter while little is known
        if rows >= most_rows or self._steps - self._plain_step >= period:
            return {}
        rooms = {}
        for task, limit in limits.items():
            if limit and (rehearsal := task.rehearse()) and rehearsal.room > 1:
                most = min(limit, MOST_GUESSES, rehearsal.room - 1)
                self._chains[task] = GuessChain(self._guesser_of(task), rehearsal, most)
                rooms[task] = rehearsal.room
        if not self._chains:
            return {}
        seconds = self._costs.hopes(rows, most_rows)
        spent = self._ask(self.draft, rooms, rows, seconds) if self.draft else 0
        for chain in self._chains.values():
            chain.extend_for_free(0)
        counts = self._best(rows, seconds, spent).counts
        return {task: self._chains[task].tokens[:count] for task, count in counts.items()}

    def learn(self, written: Mapping[Task, list[int]], rows: int, seconds: float) -> None:
        """After that step: the tokens that each task went on with, and what the step took."""
        self.checked += rows - len(written)
        self.accepted += sum(max(0, len(tokens) - 1) for tokens in written.values())
        for task, chain in self._chains.items():
            chain.learn(written[task])
        self._steps += 1
        self._plain_step = self._steps if rows == len(written) else self._plain_step
        if rows <= MOST_ROWS:
            self._costs.observe(rows, seconds)

    def keep_only(self, running: Container[Task]) -> None:
        self._chains = {}
        self._guessers = {task: x for task, x in self._guessers.items() if task in running}
        if self.draft:
            self.draft.keep_only(running)

    def _guesser_of(self, task: Task) -> Guesser:
        if task not in self._guessers:
            self._guessers[task] = Guesser(Lookup(), *map(Odds, self._odds))
        self._guessers[task].lookup.follow(task.tokens)
        return self._guessers[task]

    def _best(self, rows: int, seconds: list[float], spent: float) -> _Selection:
        """`seconds` is the step's for each number of guesses, and `spent` comes on top."""
        ranked = [(x, task) for task, chain in self._chains.items() for x in chain.chances]
        ranked.sort(key=lambda pair: -pair[0])
        del ranked[len(seconds) - 1 :]
        chances = [chance for chance, _ in ranked]
        if self._replays:  # after a wrong guess, a step of about as many rows only catches up
            extras = zip(seconds, [1, *chances], strict=False)
            seconds = [each + (1 - chance) * (each - seconds[0]) for each, chance in extras]
        tokens = accumulate(chances, initial=rows)
        rates = [count / (each + spent) for count, each in zip(tokens, seconds, strict=False)]
        guesses = rates.index(rate := max(rates))
        counts: dict[Task, int] = {}
        for _, task in ranked[:guesses]:
            counts[task] = counts.get(task, 0) + 1
        return _Selection(counts, guesses, rate)

    def _ask(
        self, draft: DraftModel, rooms: Mapping[Task, int], rows: int, seconds: list[float]
    ) -> float:
        """Lets the draft model add a guess to each chain, for as long as that is likely to pay.
        `rooms` are the tokens that each may still write. Returns the seconds expected of that."""
        token_seconds = draft.costs.seconds(MOST_ROWS) / MOST_ROWS  # in a long run
        asked, behind = [], 0
        for task, room in rooms.items():
            if (unread := draft.unread(task)) is not None:
                can_win = _LIKELY_GAIN * room * seconds[0] / rows
                if unread <= MOST_GUESSES + 1 or unread * token_seconds < can_win:
                    asked.append(task)
                    behind += unread
        spent = 0.0
        while asked:
            for task in asked:
                self._chains[task].extend_for_free(_TRUSTED)
            gains, rate = self._gains(draft, asked, rows, seconds, spent)
            paying = [task for task, gain in gains.items() if gain > 0]
            cost = draft.costs.seconds(len(paying))
            if sum(gains[task] for task in paying) > rate * cost:
                asked = paying
            elif gains and not spent and self._tries(seconds[0], behind * token_seconds, cost):
                asked = list(gains)
            else:
                break
            logits = draft.logits({task: self._chains[task].tokens for task in asked})
            claims = {task: self._chains[task].extend_by(row) for task, row in logits.items()}
            self._claims.extend(claim for claim in claims.values() if claim is not None)
            asked = [task for task, claim in claims.items() if claim is not None]
            spent += cost
        return spent

    def _gains(
        self, draft: DraftModel, tasks: list[Task], rows: int, seconds: list[float], spent: float
    ) -> tuple[dict[Task, float], float]:
        """For each chain that can go on, the tokens that one more guess is expected to give beyond
        what its row costs; and the tokens that a second is worth."""
        _, guesses, rate = self._best(rows, seconds, spent)
        has_room = guesses + 1 < len(seconds)
        price = rate * (seconds[guesses + 1] - seconds[guesses]) if has_room else 1
        gains = {}
        for task in tasks:
            chain = self._chains[task]
            if chain.is_open and draft.can_read(task, len(chain.tokens)):
                chances = map(chain.guesser.draft_odds.chance, self._claims)
                surplus = [max(0, chain.chance * chance - price) for chance in chances]
                gains[task] = sum(surplus) / len(surplus)
        return gains, rate

    def _tries(self, step: float, catching_up: float, guessing: float) -> bool:
        """Whether to ask the draft model although it does not seem to pay. All are seconds."""
        self._trial_seconds += _TRIAL_SHARE * step
        if self._trial_seconds > catching_up + _TRIAL_STEPS * guessing:
            self._trials, self._trial_seconds = _TRIAL_STEPS, 0
        self._trials = max(-1, self._trials - 1)
        return self._trials >= 0
