"""Names what each sample reads, a step at a time.

A call that is stopped for bytes that have not arrived asks for them, and is made again in the next wave. So
it finds its way through a file's index to the record, whatever the format, and no call waits by itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from . import native
from .channel import Read
from .dry_run import Call, DryRun, Reach
from .file_types import without_companions
from .native import Touch
from .paths import Place
from .trial import limit_to_steady_files

PAGE_BYTES = 4096
MAX_ATTEMPTS = 64
# One sample in so many is followed to its end, and more of the first ones.
AUDIT_PERIOD, EARLY_AUDIT_PERIOD, EARLY_SAMPLES = 128, 16, 256
# A record's last bytes are guessed, to save a wave, if they add no more than this or a quarter.
SHORT_TAIL_BYTES = 16 << 10
# C code may go on from zeros to ask for anything. After its first cold place, only small ones are fetched.
MAX_GUESSED_BYTES = 256 << 10
# Once a call has read this far on, each wave fetches half as much again.
LONG_RUN_BYTES = 8 << 10
# So many calls that may have several files are made twice, to see if they draw those at random.
REPEATS = 8
# After so many calls in a row have raised for no lack of bytes, the dataset is taken to be spoiled.
MAX_ERRORS = 8


class Spoiled(Exception):
    """A handle has failed for good, as an LMDB transaction does once it has seen a bad page."""

    def __init__(self, cold_place: int) -> None:
        self.cold_place = cold_place


@dataclass(eq=False)
class Sample:
    number: int
    key: Any
    files_named: int = 0
    attempts: int = 0
    stopped: Call | None = None
    """Its latest call, if that was stopped in a record."""
    asked: list[Touch] = field(default_factory=list)
    asked_file: Place | None = None
    """With `asked`, what it waits for."""
    passed: dict[Hashable, Touch] = field(default_factory=dict)
    """The stops in its present run that it has been led past, and that run as it first came to each."""

    @property
    def run(self) -> Touch:
        return next(reversed(self.passed.values()))

    @property
    def is_audit(self) -> bool:
        return self.number % (EARLY_AUDIT_PERIOD if self.number < EARLY_SAMPLES else AUDIT_PERIOD) == 0


class Waves:
    def __init__(self, dry_run: DryRun, load: Callable[[Any], object], usual_ends: set[Hashable]) -> None:
        self.waiting: list[Sample] = []
        """The samples of the next wave."""
        self._reads: list[Read] = []
        self._dry_run = dry_run
        self._stops = dry_run.stops
        self._load = load
        self._usual_ends = usual_ends
        self._repeats = 0
        self._errors = 0
        self._cold_place = 0

    def take_reads(self) -> list[Read]:
        """Those that were named since the last time."""
        reads, self._reads = self._reads, []
        return reads

    def next_wave(self, count: int) -> list[Sample]:
        """Takes the first `count` of those that wait. What they asked for should have arrived."""
        self.waiting.sort(key=lambda sample: sample.number)
        samples, self.waiting = self.waiting[:count], self.waiting[count:]
        for sample in samples:
            for touch in sample.asked:
                native.mark_arrived(touch.file, touch.start, touch.end)
            if sample.asked_file:
                self._dry_run.mark_ready(sample.asked_file)
        return samples

    def attempt(self, sample: Sample) -> Call:
        # Others of its wave may have shown that it has named all.
        if sample.stopped and self._ends_here(sample, sample.stopped):
            return sample.stopped
        work = functools.partial(self._load, sample.key)
        call = self._dry_run.run(work, Reach.AUDIT if sample.is_audit else Reach.LAST_STOP)
        cold = [touch for touch in call.touches if touch.cold_reads]
        sample.attempts += 1
        sample.stopped = call if cold else None
        self._check_health(call, cold)
        files_before = sample.files_named
        self._name_files(sample, call, work, needs_more=bool(cold or call.cold_open))
        needs_another_file = call.cold_open or sample.files_named > files_before
        if sample.passed and (needs_another_file or not all(_continues(sample.run, each) for each in cold)):
            self._learn(sample, None)
        if sample.attempts >= MAX_ATTEMPTS or not (cold or call.cold_open):
            self._finish(sample, call, tail=0)
        elif not cold or not self._ends_here(sample, call):
            self._ask(sample, call, cold)
        return call

    def _check_health(self, call: Call, cold: list[Touch]) -> None:
        if cold:
            self._cold_place = call.touches.index(cold[0]) + 1
        self._errors = self._errors + 1 if call.error and not cold and call.end not in self._usual_ends else 0
        if self._errors >= MAX_ERRORS and self._cold_place:
            raise Spoiled(self._cold_place)

    def _name_files(self, sample: Sample, call: Call, work: Callable[[], object], needs_more: bool) -> None:
        files = without_companions(call.opened)
        if (len(files) > 1 or self._dry_run.draws_files) and self._repeats < REPEATS:
            self._repeats += 1
            limit_to_steady_files(self._dry_run, files, self._dry_run.run(work, Reach.AUDIT).opened)
            files = files[: self._dry_run.most_files]
        for count, stop in enumerate(call.passed, 1):
            self._stops.learn(stop, None if needs_more or count < len(files) else 0)
        self._reads += [Read(sample.number, place) for place in files[sample.files_named :]]
        sample.files_named = max(sample.files_named, len(files))

    def _ends_here(self, sample: Sample, call: Call) -> bool:
        tail = None if sample.is_audit else self._stops.tail(_stop_of(call))
        if tail is not None:
            # It must not vouch for the stop that it was not led past.
            sample.passed.pop(_stop_of(call), None)
            self._finish(sample, call, tail)
        return tail is not None

    def _finish(self, sample: Sample, call: Call, tail: int) -> None:
        """Names the pages of the index too, which keeps them at hand for the job."""
        touches = [
            touch._replace(end=touch.end + tail) if touch.cold_reads else touch for touch in call.touches
        ]
        for touch in touches:
            self._name(sample, touch, is_urgent=False)
        if sample.passed:
            run = sample.run
            self._learn(sample, max((touch.end for touch in touches if _continues(run, touch)), default=0))

    def _learn(self, sample: Sample, end: int | None) -> None:
        """`end` is where its last run ended, or `None` if it needed another place."""
        for stop, touch in sample.passed.items():
            tail = None if end is None else max(0, end - touch.end)
            is_short = tail is not None and tail <= max(SHORT_TAIL_BYTES, (touch.end - touch.start) // 4)
            self._stops.learn(stop, tail if is_short else None)
        sample.passed = {}

    def _ask(self, sample: Sample, call: Call, cold: list[Touch]) -> None:
        self.waiting.append(sample)
        sample.asked, sample.asked_file = [], call.cold_open
        if call.cold_open:
            self._reads.append(Read(sample.number, call.cold_open, 0, PAGE_BYTES, is_urgent=True))
        if cold:
            sample.passed.setdefault(_stop_of(call), cold[-1])
        for position, touch in enumerate(cold):
            if position == 0 or touch.end - touch.start <= MAX_GUESSED_BYTES:
                run = touch.cold_start - touch.start
                touch = touch._replace(end=touch.end + run // 2) if run >= LONG_RUN_BYTES else touch
                sample.asked.append(touch)
                self._name(sample, touch, is_urgent=True)

    def _name(self, sample: Sample, touch: Touch, is_urgent: bool) -> None:
        if place := self._dry_run.place_of(touch.file):
            self._reads.append(Read(sample.number, place, touch.start, touch.end - touch.start, is_urgent))


def _stop_of(call: Call) -> Hashable:
    """C code raises at one line for any read, so the number of places and of missing bytes counts too."""
    lacking = sum(touch.end - touch.cold_start for touch in call.touches if touch.cold_reads)
    return call.end, len(call.touches), lacking > 2 * PAGE_BYTES, lacking > MAX_GUESSED_BYTES


def _continues(run: Touch, touch: Touch) -> bool:
    return touch.file == run.file and touch.start <= run.end and run.start < touch.end
