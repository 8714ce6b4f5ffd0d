"""Learns at which stops a call has shown all that it needs, so that it need not be run any further.

A stop is where a call first asks for what has not arrived: an open, a read or a page. Some calls are followed
to their end. If those that passed a stop hardly ever needed more, other calls end there, before they decode.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

MAX_STOPS = 1024
MIN_OUTCOMES, MAX_OUTCOMES = 8, 40
# One call in so many may need more after the last stop.
EXCEPTIONS = 20


class Stops:
    def __init__(self) -> None:
        self._outcomes: dict[Hashable, deque[int | None]] = {}
        self._tails: dict[Hashable, int | None] = {}

    def tail(self, stop: Hashable) -> int | None:
        """How many bytes a call reads on from this stop, at most. `None` unless that is known to be all."""
        return self._tails.get(stop)

    def learn(self, stop: Hashable, tail: int | None) -> None:
        """`None` says that the call went on to need something else."""
        if len(self._outcomes) >= MAX_STOPS:
            self._outcomes.clear()
            self._tails.clear()
        outcomes = self._outcomes.setdefault(stop, deque(maxlen=MAX_OUTCOMES))
        outcomes.append(tail)
        tails = [each for each in outcomes if each is not None]
        is_last = len(outcomes) >= MIN_OUTCOMES and len(outcomes) - len(tails) <= len(outcomes) // EXCEPTIONS
        self._tails[stop] = max(tails) if is_last else None
