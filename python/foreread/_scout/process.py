"""The scout's life: it goes on with its copy of the sampler, and names files ahead of the job."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import itertools
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from . import trial
from .channel import Channel, Ending, new_id
from .dry_run import DryRun
from .memory import Memory
from .paths import Place
from .progress import MAX_BATCHES_AHEAD, Progress, Stage

if TYPE_CHECKING:
    from .loaders import Loader

# SIGALRM ends a scout that spends this long on one step.
HANG_SECONDS = 10
# Its lead starts small, for a job that only looks at one batch, and grows with the job's progress.
FIRST_LEAD_FILES, MAX_LEAD_FILES = 1024, 8192
# Names are sent once there are this many, or the first has waited this long.
MESSAGE_FILES, MESSAGE_SECONDS = 256, 0.01
# So many calls are named before the trial, so that the job need not wait for that.
EARLY_CALLS, EARLY_SECONDS = 256, 0.05
# A dataset that opens nothing in a mount runs in full, so the scout soon leaves it alone.
MAX_IDLE_CALLS, MAX_IDLE_SECONDS = 512, 1.0
DRAWS_AT_ONCE = 16
SHORTEST_NAP, LONGEST_NAP = 0.01, 0.25
MEMORY_CHECK_SECONDS = 0.25


class Fruitless(Exception):
    pass


class NoRoom(Exception):
    """The job has grown since the fork."""


def run(
    mounts: list[bytes],
    progress: Progress,
    loader: Loader,
    batch: Any,
    number: int,
    needs_trial: bool,
) -> None:
    """`batch` is the one that the job has just drawn, and `number` counts those before it."""
    # The job's garbage may have finalizers.
    gc.freeze()
    signal.alarm(HANG_SECONDS)
    sys.settrace(None)
    sys.setprofile(None)
    dry_run = DryRun(mounts)
    channel = Channel(progress.order_id, is_resumed=number > 0)
    channel.notify(mounts, Ending.NONE)
    scout = Scout(mounts, progress, loader, dry_run, channel)
    try:
        scout.name_all(batch, number, needs_trial)
    except Fruitless:
        channel.notify(mounts, Ending.ABANDONED)
        progress.stage = Stage.FRUITLESS
    except NoRoom:
        progress.stage = Stage.NO_ROOM
    else:
        channel.notify(mounts, Ending.COMPLETE)
        progress.stage = Stage.COMPLETE


class Scout:
    def __init__(
        self, mounts: list[bytes], progress: Progress, loader: Loader, dry_run: DryRun, channel: Channel
    ) -> None:
        self._mounts = mounts
        self._progress = progress
        self._loader = loader
        self._dry_run = dry_run
        self._channel = channel
        self._habit = trial.Habit()
        self._unsent: list[Place] = []
        self._sent_at = self._found_at = time.monotonic()
        self._memory, self._memory_checked_at = Memory(), time.monotonic()
        self._idle_calls = 0
        self._batches = self._calls = self._largest_batch = 0

    def name_all(self, first: Any, number: int, needs_trial: bool) -> None:
        batches = self._draw(first, number, _save_generators())
        self._loader.become_worker()
        self._dry_run.trial(self._loader.start_worker)
        if needs_trial:
            batches = itertools.chain(self._begin_with_trial(batches), batches)
        self._progress.stage = Stage.NAMING
        for number, batch in batches:
            self._wait_for_job(number)
            # The job has read it by now.
            if number >= self._progress.drawn - self._loader.batches_in_hand:
                for key in self._keys(batch):
                    self._unsent += self._files_of(key)
                    if (
                        len(self._unsent) >= MESSAGE_FILES
                        or time.monotonic() > self._sent_at + MESSAGE_SECONDS
                    ):
                        self._send()
        self._send()

    def _draw(self, first: Any, number: int, restore: Callable[[], None]) -> Iterator[tuple[int, Any]]:
        """The dataset's own use of the global generators is kept from the sampler, as it is with workers."""
        draws = None
        while True:
            signal.alarm(HANG_SECONDS)
            restore()
            draws = draws or enumerate(self._loader.draws(first, number), number)
            batches = []
            for its_number, (draw, batch) in itertools.islice(draws, DRAWS_AT_ONCE):
                self._progress.expect(its_number, draw)
                # A batch sampler may fill one list again and again.
                batches.append((its_number, copy.copy(batch) if type(batch) is list else batch))
            if not batches:
                return
            restore = _save_generators()
            yield from batches

    def _begin_with_trial(self, batches: Iterator[tuple[int, Any]]) -> list[tuple[int, Any]]:
        """Returns the batches that it took, if they have to be named again."""
        taken = [next(batches)]
        if not any(self._files_of(key) for key in self._loader.keys(taken[0][1])[:1]):
            self._loader.keep_keys_whole()
        named: list[tuple[Any, Place]] = []
        deadline = time.monotonic() + EARLY_SECONDS
        while True:
            named += [(key, place) for key in self._keys(taken[-1][1]) for place in self._files_of(key)]
            is_enough = len(named) >= EARLY_CALLS or (len(named) > 1 and time.monotonic() > deadline)
            if is_enough or (following := next(batches, None)) is None:
                break
            taken.append(following)
        if not named:
            raise Fruitless
        first, place = named[0]
        others = [key for key, its in named if its != place]
        is_sent = bool(others) and not trial.is_large(place)
        if is_sent:
            self._unsent = [place for _, place in named]
            self._send()

        self._progress.stage = Stage.TRIAL
        runs = (functools.partial(self._load, key) for key in (first, others[0] if others else named[-1][0]))
        self._habit = trial.learn(self._dry_run, next(runs), next(runs), is_varied=bool(others))
        if not self._habit.positions:
            raise Fruitless
        self._found_at = time.monotonic()
        # A collate function may have told the dataset its epoch. A call that opens nothing kept its sample.
        if is_sent and self._habit.is_plain and self._files_of(first) in ([place], []):
            self._progress.is_plain = True
            return []
        self._channel.notify(self._mounts, Ending.ABANDONED)
        self._progress.order_id = self._channel.order_id = new_id()
        self._channel.notify(self._mounts, Ending.NONE)
        return taken

    def _load(self, key: Any) -> None:
        self._loader.collate(self._loader.fetch(key))

    def _keys(self, batch: Any) -> list[Any]:
        keys = self._loader.keys(batch)
        self._batches += 1
        self._calls += len(keys)
        self._largest_batch = max(self._largest_batch, len(keys))
        return keys

    def _files_of(self, key: Any) -> list[Place]:
        signal.alarm(HANG_SECONDS)
        opened = self._dry_run.files_of(functools.partial(self._loader.fetch, key))
        if opened:
            self._idle_calls, self._found_at = 0, time.monotonic()
        else:
            self._idle_calls += 1
            is_slow = self._idle_calls > 8 and time.monotonic() > self._found_at + MAX_IDLE_SECONDS
            if is_slow or self._idle_calls > MAX_IDLE_CALLS:
                raise Fruitless
        return self._habit.pick(opened)

    def _send(self) -> None:
        channel, files = self._channel, len(self._habit.positions)
        channel.spread = self._loader.batches_in_hand * self._largest_batch * files
        if not channel.length and self._progress.stage == Stage.NAMING and self._batches:
            channel.length = self._loader.keys_in_an_epoch(self._calls / self._batches) * files
        # A slow mount is not a hang, and a server that restarts loses only this message.
        signal.alarm(0)
        with contextlib.suppress(OSError):
            channel.send(self._unsent)
        self._unsent, self._sent_at = [], time.monotonic()

    def _wait_for_job(self, number: int) -> None:
        size = max(1, self._largest_batch * len(self._habit.positions))
        nap = SHORTEST_NAP
        while True:
            self._check_memory()
            drawn = self._progress.drawn
            lead = min(FIRST_LEAD_FILES // size + 2 * drawn, MAX_LEAD_FILES // size)
            if number < drawn + min(max(lead, 4), MAX_BATCHES_AHEAD - 2 * DRAWS_AT_ONCE):
                return
            self._send()
            time.sleep(nap)
            nap = min(2 * nap, LONGEST_NAP)
            self._found_at = time.monotonic()

    def _check_memory(self) -> None:
        if time.monotonic() > self._memory_checked_at + MEMORY_CHECK_SECONDS:
            self._memory_checked_at = time.monotonic()
            if self._memory.spare_bytes() < 0:
                raise NoRoom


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
