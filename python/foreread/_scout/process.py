"""The scout's life: it goes on with its copy of the sampler, and names reads ahead of the job."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .channel import Channel, Ending, Read, new_id
from .dry_run import Call, Caution, DryRun, Reach
from .file_types import LARGE_BYTES
from .forks import expect_progress, expect_wait
from .memory import Memory
from .order import HeadStart, Order
from .paths import Place
from .progress import Progress, Stage
from .trial import Findings, Trial
from .waves import Sample, Spoiled, Waves

if TYPE_CHECKING:
    from .loaders import Loader

# Within a wave, reads are sent this often.
MESSAGE_SECONDS = 0.01
# So many first files are named before the trial, so that the job need not wait for that.
EARLY_CALLS, EARLY_SECONDS = 256, 0.05
# A dataset that reads nothing in a mount runs in full, so the scout soon leaves it alone.
MAX_IDLE_CALLS, MAX_IDLE_SECONDS = 512, 1.0
# The first waves are small, since all their records are fetched at once and decoded.
FIRST_WAVE, LARGEST_WAVE = 16, 256
# A sample is near the job within so many times the samples that its workers have in hand.
NEAR_SPREADS = 3
SHORTEST_NAP, LONGEST_NAP = 0.01, 0.25


class Fruitless(Exception):
    """Its text is the dataset's latest exception, if any."""


class NoRoom(Exception):
    """The job has grown since the fork."""


def run(
    mounts: list[bytes], progress: Progress, loader: Loader, batch: Any, number: int, caution: Caution
) -> None:
    """`batch` is the one that the job has just drawn, and `number` counts those before it."""
    channel = Channel(progress.order_id, is_resumed=number > 0, stays_open=True)
    channel.notify(mounts, Ending.NONE)
    order = Order(loader, progress, batch, number)
    scout = Scout(mounts, progress, loader, order, DryRun(mounts, progress, caution), channel)
    try:
        scout.name_all(caution)
        progress.stage = Stage.COMPLETE
    except Fruitless as reason:
        channel.notify(mounts, Ending.FAILED if str(reason) else Ending.ABANDONED, str(reason))
        progress.stage = Stage.FRUITLESS
    except NoRoom:
        progress.stage = Stage.NO_ROOM
    except Spoiled as spoiled:
        progress.cold_place = spoiled.cold_place


class Scout:
    def __init__(
        self,
        mounts: list[bytes],
        progress: Progress,
        loader: Loader,
        order: Order,
        dry_run: DryRun,
        channel: Channel,
    ) -> None:
        self._mounts = mounts
        self._progress = progress
        self._loader = loader
        self._order = order
        self._dry_run = dry_run
        self._channel = channel
        self._memory = Memory()
        # Samples that have been drawn, and have yet to join a wave.
        self._fresh: deque[Sample] = deque()
        self._sent_at = self._found_at = time.monotonic()
        self._idle_calls = 0
        self._reads_sent = 0
        self._head_start = HeadStart(order)
        self._urgent_mounts: set[bytes] = set()

    def name_all(self, caution: Caution) -> None:
        self._loader.become_worker()
        self._dry_run.run(self._loader.start_worker, Reach.TRIAL)
        self._dry_run.hear_of_cold_reads()
        if not caution.may_decode:
            self._dry_run.types.whole_up_to = LARGE_BYTES
        self._check_split_keys()
        early = self._name_first_files() if caution.names_early else []
        findings = self._try_calls(early) if caution.may_decode else Findings()
        load = self._load_and_collate if findings.collator_reads else self._loader.fetch
        self._run_waves(Waves(self._dry_run, load, findings.usual_ends))
        if not self._dry_run.most_files:
            self._draw_for_shadows()
            return
        self._channel.notify(self._mounts, Ending.COMPLETE)
        # The mount does not see a read of a record that is in place, so it has to be told how far the job is.
        while self._channel.done is not None and self._channel.done < self._order.count:
            self._nap(SHORTEST_NAP, Ending.COMPLETE)

    def _load_and_collate(self, key: Any) -> None:
        self._loader.collate(self._loader.fetch(key))

    def _upcoming(self) -> Iterator[Sample]:
        """From the first fresh sample on. They all stay fresh."""
        position = 0
        while position < len(self._fresh) or not self._order.is_exhausted:
            expect_progress()
            if position == len(self._fresh):
                self._fresh += self._order.next_batch()
            else:
                yield self._fresh[position]
                position += 1

    def _first_file(self, key: Any) -> Call:
        return self._dry_run.run(functools.partial(self._loader.fetch, key), Reach.FIRST_FILE)

    def _check_split_keys(self) -> None:
        """An index that is a list is taken apart, unless the dataset reads nothing for a part."""
        if self._loader.splits(self._order.first):
            call = self._first_file(self._loader.keys(self._order.first)[0])
            if not (call.opened or call.touches):
                self._loader.keep_keys_whole()

    def _name_first_files(self) -> list[tuple[Sample, Place]]:
        """Returns the samples for which it found a file."""
        found: list[tuple[Sample, Place]] = []
        deadline = time.monotonic() + EARLY_SECONDS
        for sample in self._upcoming():
            call = self._first_file(sample.key)
            found += [(sample, place) for place in call.opened[:1]]
            is_late = sample.number > 0 and time.monotonic() > deadline
            if sample.number + 1 >= EARLY_CALLS or is_late or (call.touches and not call.opened):
                break
        # A file that all of them open first is an index.
        if len({place for _, place in found}) > 1:
            self._send([Read(sample.number, place) for sample, place in found])
            for sample, _ in found:
                sample.files_named = 1
        return found

    def _try_calls(self, early: list[tuple[Sample, Place]]) -> Findings:
        trial = Trial(self._dry_run, self._loader)
        calls: list[Call] = []
        alike = {sample.number for sample, place in early[1:] if place == early[0][1] and sample.files_named}
        for sample in self._upcoming():
            if sample.number not in alike:
                call = trial.run(sample.key)
                self._count_if_idle(call)
                calls += [call] if call.opened or call.touches else []
            if len(calls) == 2:
                break
        if not calls:
            raise Fruitless
        findings = trial.conclude(calls[0], calls[-1], trial.run(sample.key))
        if not findings.is_foreseeable:
            raise Fruitless
        # A collate function may have told the dataset its epoch. A call that opens nothing kept its sample.
        if early and early[0][0].files_named:
            sample, place = early[0]
            if not self._dry_run.types.of(place).is_whole or self._first_file(sample.key).opened not in (
                [place],
                [],
            ):
                self._begin_again()
        self._found_at = time.monotonic()
        return findings

    def _begin_again(self) -> None:
        self._channel.notify(self._mounts, Ending.ABANDONED)
        self._progress.order_id = self._channel.order_id = new_id()
        self._channel.notify(self._mounts, Ending.NONE)
        for sample in self._fresh:
            sample.files_named = 0

    def _run_waves(self, waves: Waves) -> None:
        size, nap, has_room = FIRST_WAVE, SHORTEST_NAP, True
        while self._dry_run.most_files and (self._fresh or waves.waiting or not self._order.is_exhausted):
            waves.waiting += self._head_start.give_up_if_needless()
            if has_room:
                samples = waves.next_wave(len(waves.waiting))
                samples += self._take_fresh(size - len(samples))
            else:
                # The mount fetches what the job needs next all the same, so those samples go on.
                near = self._order.done() + NEAR_SPREADS * self._channel.spread
                samples = waves.next_wave(sum(sample.number < near for sample in waves.waiting))
            self._run_wave(waves, samples)
            self._call_for_shadows()
            has_room = self._await_urgent()
            size = min(2 * size, LARGEST_WAVE) if has_room else max(size // 2, FIRST_WAVE)
            if samples:
                nap = SHORTEST_NAP
            else:
                self._nap(nap)
                nap = min(2 * nap, LONGEST_NAP) if self._channel.done is None else SHORTEST_NAP

    def _run_wave(self, waves: Waves, samples: list[Sample]) -> None:
        for sample in samples:
            if self._head_start.admits(sample, self._channel.spread):
                expect_progress()
                self._count_if_idle(waves.attempt(sample))
            if sample is samples[-1] or time.monotonic() > self._sent_at + MESSAGE_SECONDS:
                self._send(waves.take_reads())

    def _call_for_shadows(self) -> None:
        if self._dry_run.draws_files:
            self._progress.base_seed = self._loader.base_seed
            self._progress.steady_files = self._dry_run.most_files
            self._progress.wants_shadows = 1

    def _draw_for_shadows(self) -> None:
        """The dataset draws all its files at random, so the scout can give only the indices."""
        if not self._loader.workers:
            raise Fruitless
        self._channel.notify(self._mounts, Ending.ABANDONED)
        self._call_for_shadows()
        while not self._order.is_exhausted:
            if not self._take_fresh(LARGEST_WAVE):
                self._nap(LONGEST_NAP)

    def _take_fresh(self, count: int) -> list[Sample]:
        reads_of_a_sample = max(1.0, self._reads_sent / max(1, self._order.count))
        while len(self._fresh) < count and not self._order.is_exhausted:
            if self._order.is_far_enough(reads_of_a_sample):
                break
            expect_progress()
            self._fresh += self._order.next_batch()
        return [self._fresh.popleft() for _ in range(min(count, len(self._fresh)))]

    def _count_if_idle(self, call: Call) -> None:
        if call.opened or call.touches or call.cold_open:
            self._idle_calls, self._found_at = 0, time.monotonic()
            return
        self._idle_calls += 1
        is_slow = self._idle_calls > 8 and time.monotonic() > self._found_at + MAX_IDLE_SECONDS
        if is_slow or self._idle_calls > MAX_IDLE_CALLS:
            raise Fruitless(call.error)

    def _send(self, reads: list[Read]) -> None:
        channel = self._channel
        channel.spread = self._loader.batches_in_hand * self._order.largest_batch
        channel.length = channel.length or self._order.length()
        if channel.done is not None or any(read.length for read in reads):
            channel.done = self._order.done()
        self._urgent_mounts.update(read.place[0] for read in reads if read.is_urgent)
        self._reads_sent += sum(not read.is_urgent for read in reads)
        expect_wait()
        # A server that restarts loses only this message.
        with contextlib.suppress(OSError):
            channel.send(reads)
        self._sent_at = time.monotonic()
        self._check_memory()

    def _await_urgent(self) -> bool:
        """False if a mount has no room for all of it until the job has moved on."""
        has_arrived = self._channel.await_urgent(self._urgent_mounts)
        if has_arrived:
            self._urgent_mounts.clear()
        return has_arrived

    def _nap(self, seconds: float, ending: Ending = Ending.NONE) -> None:
        expect_wait()
        time.sleep(seconds)
        if self._channel.done not in (None, done := self._order.done()):
            self._channel.done = done
            self._channel.notify(self._mounts, ending)
        self._check_memory()
        self._found_at = time.monotonic()

    def _check_memory(self) -> None:
        if self._memory.is_running_out():
            raise NoRoom
