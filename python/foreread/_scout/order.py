"""The samples of an epoch, drawn from the scout's copy of the sampler a bounded way ahead of the job."""

from __future__ import annotations

import copy
import itertools
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .progress import BATCH_SLOTS, MAX_BATCHES_AHEAD, Progress
from .waves import Sample

if TYPE_CHECKING:
    from .loaders import Loader

# The lead starts small, for a job that only looks at one batch, and grows with the job's progress.
FIRST_LEAD_READS, MAX_LEAD_READS = 1024, 8192
MIN_LEAD_BATCHES = 4
DRAWS_AT_ONCE = 16
# A job that finishes no batch for this long is not about to overtake the scout.
STANDSTILL_SECONDS = 0.1
# The scout is safely ahead once it leads by so many times the samples that the workers have in hand.
SAFE_LEAD_SPREADS = 2


class Order:
    def __init__(self, loader: Loader, progress: Progress, first: Any, number: int) -> None:
        """`first` is the batch that the job has just drawn, and `number` counts those before it."""
        self.first = first
        self.is_exhausted = False
        self.count = 0
        """How many samples it has given."""
        self.largest_batch = 1
        self._loader = loader
        self._progress = progress
        self._batches = self._draw(first, number, _save_generators())
        self._first_batch = self._next_batch = number
        # The number of each batch that the job has yet to finish, and that of its first sample.
        self._starts: deque[tuple[int, int]] = deque()

    def next_batch(self) -> list[Sample]:
        batch = next(self._batches, self)
        if batch is self:
            self.is_exhausted = True
            return []
        keys = self._loader.keys(batch)
        samples = [Sample(number, key) for number, key in enumerate(keys, self.count)]
        self._starts.append((self._next_batch, self.count))
        self._next_batch += 1
        self.count += len(keys)
        self.largest_batch = max(self.largest_batch, len(keys))
        return samples

    def is_far_enough(self, reads_of_a_sample: float) -> bool:
        drawn, size = self._progress.drawn, max(1, round(self.largest_batch * reads_of_a_sample))
        lead = min(FIRST_LEAD_READS // size + 2 * drawn, MAX_LEAD_READS // size)
        most = BATCH_SLOTS // 2 if self._progress.wants_shadows else MAX_BATCHES_AHEAD
        return bool(self._next_batch >= drawn + min(max(lead, MIN_LEAD_BATCHES), most - 2 * DRAWS_AT_ONCE))

    def done(self) -> int:
        """The job has read every sample below this."""
        finished = self._progress.drawn - self._loader.batches_in_hand
        while self._starts and self._starts[0][0] < finished:
            self._starts.popleft()
        return self._starts[0][1] if self._starts else self.count

    def length(self) -> int:
        """About how many samples the epoch has, or 0."""
        return self._loader.keys_in_an_epoch(self.count / max(1, self._next_batch - self._first_batch))

    def _draw(self, first: Any, number: int, restore: Callable[[], None]) -> Iterator[Any]:
        """The dataset's own use of the global generators is kept from the sampler, as it is with workers."""
        draws = None
        while True:
            restore()
            draws = draws or enumerate(self._loader.draws(first, number), number)
            batches = []
            for its_number, (draw, batch) in itertools.islice(draws, DRAWS_AT_ONCE):
                self._progress.expect(its_number, draw)
                # The first ones are drawn before the scout knows if shadows will need them.
                if self._loader.workers and (
                    self._progress.wants_shadows or its_number < number + BATCH_SLOTS // 2
                ):
                    self._progress.publish(its_number, draw)
                # A batch sampler may fill one list again and again.
                batches.append(copy.copy(batch) if type(batch) is list else batch)
            if not batches:
                return
            restore = _save_generators()
            yield from batches


class HeadStart:
    """A record takes several waves, so a scout just ahead of a quick job would finish none in time."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._first_in_reach = 0
        self._passed_over: list[Sample] = []
        self._done, self._moved_at = 0, 0.0
        self._is_quick = self._leads = False

    def admits(self, sample: Sample, spread: int) -> bool:
        """Once a quick job has overtaken a record, the `spread` samples in its hands are passed over."""
        done = self._follow_job()
        if sample.stopped and self._is_quick and self._first_in_reach <= sample.number < done:
            self._first_in_reach, self._leads = done + spread, False
        self._leads |= sample.number >= done + SAFE_LEAD_SPREADS * spread
        if done <= sample.number < self._first_in_reach:
            self._passed_over.append(sample)
        return sample.number >= max(done, self._first_in_reach)

    def give_up_if_needless(self) -> list[Sample]:
        """Returns what was passed over once the scout leads, or the job stands still over its misses."""
        done = self._follow_job()
        self._passed_over = [sample for sample in self._passed_over if sample.number >= done]
        if not self._leads and time.monotonic() < self._moved_at + STANDSTILL_SECONDS:
            return []
        samples, self._passed_over, self._first_in_reach = self._passed_over, [], 0
        return samples

    def _follow_job(self) -> int:
        if (done := self._order.done()) != self._done:
            now = time.monotonic()
            self._is_quick = now < self._moved_at + STANDSTILL_SECONDS
            self._done, self._moved_at = done, now
        return done


def _save_generators() -> Callable[[], None]:
    """Returns what puts Python's, numpy's and torch's global generators back as they are now."""
    torch: Any = sys.modules["torch"]
    numpy: Any = sys.modules.get("numpy.random")
    states = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()

    def restore() -> None:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.set_state(states[2])

    return restore
