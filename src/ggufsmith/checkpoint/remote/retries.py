"""Tries a request again after a pause that grows, or after the one that the server asks for."""

import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from ggufsmith.errors import Error, TransientError, warn

Answer = TypeVar("Answer")

TRIES = 13  # in a row with nothing gained, whose pauses come to five minutes
# Seconds.
FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60
# A Ctrl-C that comes just before a wait, or in another thread, does not end that wait.
SECONDS_A_WAIT = 0.1
_WORTH_A_WARNING = 10
_LONGEST_LIMIT = 900  # the Hub counts requests over five minutes


class StoppedError(Exception):
    """The work that wanted this has ended."""


class RateLimitedError(TransientError):
    def __init__(self, seconds: float, file: object) -> None:
        wait = f"{seconds:,.0f} seconds" if seconds >= 1 else "a while"
        way_out = f"wait {wait}, or log in with `hf auth login` for a higher limit"
        super().__init__("Hugging Face takes no more requests now (HTTP 429)", way_out, file=file)
        self.seconds = seconds


class Retrier:
    """One for all the threads that talk to a server, since its rate limit holds for them all."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._not_before = 0.0  # on the monotonic clock

    def __call__(
        self,
        request: Callable[[], Answer],
        gained: Callable[[], int] = lambda: 0,
        tries: int = TRIES,
    ) -> Answer:
        """Only a `TransientError` gets another try. One after which `gained` has grown is free."""
        failures = refusals = 0
        while True:
            while (left := self._not_before - time.monotonic()) > 0:
                self._pause(left)
            self._pause(0)
            before = gained()
            try:
                return request()
            except TransientError as error:
                if gained() > before:
                    failures = refusals = 0
                    continue
                limit = _as_rate_limit(error)
                failures, refusals = failures + (not limit), refusals + bool(limit)
                if limit and (refusals >= TRIES or limit.seconds > _LONGEST_LIMIT):
                    raise limit from None
                if failures >= tries:
                    raise
                pause = min(FIRST_PAUSE * 2 ** (failures + refusals - 1), _LONGEST_PAUSE)
                if limit:
                    self._hold_back(max(pause, limit.seconds), limit)
                else:  # threads that failed together do not come back together
                    self._pause(pause * random.uniform(0.75, 1.25))

    def _hold_back(self, seconds: float, limit: Error) -> None:
        until = time.monotonic() + seconds
        is_news = until - max(self._not_before, until - seconds) >= _WORTH_A_WARNING
        self._not_before = max(self._not_before, until)
        if is_news:
            warn(f"{limit.file}: {limit.cause}; going on in {seconds:.0f} seconds")

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self.stopped.wait(min(until - time.monotonic(), SECONDS_A_WAIT)):
            if time.monotonic() >= until:
                return
        raise StoppedError


def seconds_asked(headers: Mapping[str, str]) -> float:
    """By Retry-After, a number or a date, or by the Hub's own `"resolvers";r=0;t=55`; or else 0."""
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,12}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    spent = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,12})", headers.get("RateLimit", ""))
    return int(spent[1]) if spent else 0


def _as_rate_limit(error: Error) -> RateLimitedError | None:
    """The Hub's client keeps the response in an error that caused ours."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, RateLimitedError):
            return cause
        response = getattr(cause, "response", None)
        if response is not None and getattr(response, "status_code", 0) == 429:
            return RateLimitedError(seconds_asked(response.headers), error.file)
        cause = cause.__cause__
    return None
