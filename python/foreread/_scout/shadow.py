"""A shadow's life: a copy of one worker, which runs its batches ahead of it with a stand-in for every file.

It has the worker's generators and iterator, so it opens what the worker will, however those files are chosen.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from .batches import Batches
from .channel import Channel, Ending, Read
from .dry_run import Caution, DryRun, Reach
from .forks import expect_progress, expect_wait
from .keys import load
from .memory import Memory
from .paths import Place
from .progress import Progress, Stage
from .threads import use_one_thread

LEAD_FILES, MIN_LEAD_BATCHES = 1024, 4
# A larger file is more likely a shard of many samples, for which a stand-in names nothing.
WHOLE_BYTES = 8 << 20
# It gives up if so many batches in a row open no file.
MAX_IDLE_BATCHES = 3
NAP_SECONDS = 0.02


class Shadow:
    def __init__(self, mounts: list[bytes], progress: Progress) -> None:
        use_one_thread()
        self._mounts = mounts
        self._progress = progress
        self._dry_run = DryRun(mounts, progress, Caution())
        self._dry_run.types.whole_up_to = WHOLE_BYTES
        self._channel = Channel(progress.order_id, stays_open=True)
        self._memory = Memory()

    def follow_stream(self, fetch: Callable[[], object]) -> None:
        """`fetch` gives an iterable dataset's next batch."""
        self._name_all(self._files_of_stream(fetch))

    def follow_batches(self, fetcher: Any, batches: Batches, first: Any, loaded: int, workers: int) -> None:
        """`first` is the worker's present batch of a map-style dataset. `loaded` of its samples are done."""
        self._name_all(self._files_of_batches(fetcher, batches, first, loaded, workers))

    def _name_all(self, batches: Iterator[list[Place]]) -> None:
        self._channel.notify(self._mounts, Ending.NONE)
        named = idle_batches = 0
        for count, files in enumerate(batches, 1):
            idle_batches = 0 if files else idle_batches + 1
            if idle_batches >= MAX_IDLE_BATCHES or self._memory.is_running_out():
                self._progress.stage = Stage.FRUITLESS
                return
            self._channel.spread = max(self._channel.spread, len(files))
            expect_wait()
            with contextlib.suppress(OSError):
                self._channel.send([Read(sample, place) for sample, place in enumerate(files, named)])
            named += len(files)
            lead = max(MIN_LEAD_BATCHES, LEAD_FILES // max(1, self._channel.spread))
            while count >= self._progress.drawn + lead:
                time.sleep(NAP_SECONDS)
        self._channel.notify(self._mounts, Ending.COMPLETE)
        self._progress.stage = Stage.COMPLETE

    def _files_of(self, work: Callable[[], object]) -> list[Place]:
        expect_progress()
        return self._dry_run.run(work, Reach.SHADOW).opened

    def _files_of_stream(self, fetch: Callable[[], object]) -> Iterator[list[Place]]:
        has_ended = False

        def work() -> None:
            nonlocal has_ended
            try:
                fetch()
            except StopIteration:
                has_ended = True

        while not has_ended:
            yield self._files_of(work)

    def _files_of_batches(
        self, fetcher: Any, batches: Batches, first: Any, loaded: int, workers: int
    ) -> Iterator[list[Place]]:
        if (start := batches.number_of(first)) is None:
            return
        for number in itertools.count(start, workers):
            expect_wait()
            while not (found := batches.get(number)):
                time.sleep(NAP_SECONDS)
            yield self._files_of_batch(fetcher, found[0], loaded, batches.steady_files())
            loaded = 0

    def _files_of_batch(self, fetcher: Any, batch: Any, loaded: int, steady_files: int) -> list[Place]:
        samples: list[Any] = []
        files: list[Place] = []
        for key in itertools.islice(batch, loaded, None) if fetcher.auto_collation else [batch]:
            files += self._files_of(functools.partial(_load, fetcher, key, samples))[steady_files:]
        # A collator may draw a random number for each sample, so it gets a batch of the full size.
        samples += samples[-1:] * loaded
        return files + self._files_of(
            lambda: fetcher.collate_fn(samples if fetcher.auto_collation else samples[0])
        )


def _load(fetcher: Any, key: Any, samples: list[Any]) -> None:
    loaded = load(fetcher.dataset, fetcher.auto_collation, key)
    samples += loaded if fetcher.auto_collation else [loaded]
