"""A worker's side of its shadow: it starts one when the job waits, and keeps it for as long as that helps."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import forks, native
from .batches import Batches
from .channel import Channel, Ending
from .paths import scouted_mounts
from .progress import Progress, Stage
from .shadow import Shadow

# A shadow starts once fetches have been blocked this long, and for this share of the time.
MIN_BLOCKED_SECONDS, MIN_BLOCKED_SHARE = 0.25, 0.1
# A worker that spends less of its time in fetches is ahead of the job.
MIN_BUSY_SHARE = 0.8
MAX_WINDOW_SECONDS = 2.5
# Within a batch, the worker's waits are looked at this often.
SLOW_BATCH_SECONDS = 0.1
# After so many batches and seconds, a batch must be blocked for less than this share of what it was.
PROOF_BATCHES, PROOF_SECONDS, PROOF_SHARE = 4, 1.0, 0.7
# A shadow that fails is replaced at once, and then after ever longer pauses.
PAUSE_GROWTH, MAX_FAILURES = 8, 5


@dataclass
class Window:
    """What fetches have cost since it began."""

    began: float = field(default_factory=time.monotonic)
    batches: float = 0
    busy: float = 0
    blocked: float = 0


class Watcher:
    """There is one for each fetcher, which lasts for an epoch."""

    def __init__(self, fetch: Callable[[Any, Any], Any], is_iterable: bool) -> None:
        self._fetch = fetch
        self._is_iterable = is_iterable
        self._worker = sys.modules["torch.utils.data"].get_worker_info()
        self._owner = os.getpid()
        self._window = Window()
        self._began = self._blocked_before = 0.0
        self._share_counted = 0.0
        self._shadow: forks.Copy | None = None
        self._mounts: list[bytes] = []
        self._blocked_alone = 0.0
        self._failures = 0
        self._not_before = 0.0

    def __del__(self) -> None:
        # Not `contextlib.suppress`: at exit, the module's names may be gone.
        try:
            if os.getpid() == self._owner:
                self._dismiss()
        except Exception:
            pass

    def before_fetch(self, fetcher: Any, batch: Any) -> None:
        if os.getpid() != self._owner:
            return
        if self._shadow:
            self._shadow.progress.drawn += 1
            self._judge(self._shadow)
        self._share_counted = 0
        self._go_on(fetcher, batch, loaded=0)

    def between_samples(self, fetcher: Any, batch: list[Any], loaded: int) -> None:
        """A cold batch can take seconds, which a shadow need not wait out."""
        is_slow = time.monotonic() >= self._began + SLOW_BATCH_SECONDS
        if is_slow and not self._shadow and os.getpid() == self._owner:
            self._count(loaded / len(batch))
            self._go_on(fetcher, batch, loaded)

    def after_fetch(self) -> None:
        self._count(1)

    def _count(self, share_of_batch: float) -> None:
        self._window.batches += share_of_batch - self._share_counted
        self._window.busy += time.monotonic() - self._began
        self._window.blocked += _blocked_clock() - self._blocked_before
        self._share_counted = share_of_batch

    def _go_on(self, fetcher: Any, batch: Any, loaded: int) -> None:
        """Starts a shadow if one is due, and times the rest of the batch, past its `loaded` samples."""
        window, now = self._window, time.monotonic()
        if not self._shadow and (
            window.blocked >= MIN_BLOCKED_SECONDS or now > window.began + MAX_WINDOW_SECONDS
        ):
            self._window = Window()
            if now >= self._not_before and self._keeps_job_waiting(window) and forks.budget.has_room():
                self._blocked_alone = window.blocked / window.batches
                self._start(fetcher, batch, loaded)
        self._began, self._blocked_before = time.monotonic(), _blocked_clock()

    def _keeps_job_waiting(self, window: Window) -> bool:
        elapsed = time.monotonic() - window.began
        is_awaited = not self._worker or window.busy >= MIN_BUSY_SHARE * elapsed
        return is_awaited and window.blocked >= max(MIN_BLOCKED_SECONDS, MIN_BLOCKED_SHARE * elapsed)

    def _start(self, fetcher: Any, batch: Any, loaded: int) -> None:
        workers = self._worker.num_workers if self._worker else 1
        batches = None if self._is_iterable else self._find_batches()
        if not (self._is_iterable or batches):
            return
        # Should this fail, it is not tried again.
        self._not_before = math.inf
        mounts = self._mounts = scouted_mounts()
        if not mounts:
            return

        def life() -> None:
            shadow = Shadow(mounts, copy.progress)
            if batches:
                shadow.follow_batches(fetcher, batches, batch, loaded, workers)
            else:
                shadow.follow_stream(functools.partial(self._fetch, fetcher, batch))

        copy = self._shadow = forks.Copy(Progress.shared())
        try:
            copy.start(mounts, life, siblings=workers)
        except native.Refused:
            self._shadow = None
            return
        # It decodes, so it takes only the CPU time that the job leaves.
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.sched_setscheduler(copy.pid, os.SCHED_IDLE, os.sched_param(0))

    def _find_batches(self) -> Batches | None:
        job = multiprocessing.parent_process()
        return Batches.find(job.pid, self._worker.seed - self._worker.id) if job and job.pid else None

    def _judge(self, shadow: forks.Copy) -> None:
        window, has_ended = self._window, shadow.status() is not None
        if has_ended and shadow.progress.stage == Stage.FRUITLESS:
            self._dismiss()
        elif has_ended and shadow.progress.stage != Stage.COMPLETE:
            self._replace()
        elif window.batches >= PROOF_BATCHES and time.monotonic() >= window.began + PROOF_SECONDS:
            if window.blocked / window.batches > PROOF_SHARE * self._blocked_alone:
                self._replace()
            else:
                self._failures, self._window = 0, Window()

    def _replace(self) -> None:
        """The worker's draws may have departed from the shadow's. A new copy starts from the right ones."""
        self._dismiss()
        if self._failures < MAX_FAILURES:
            self._not_before = time.monotonic() + PAUSE_GROWTH**self._failures - 1
        self._failures += 1

    def _dismiss(self) -> None:
        shadow, self._shadow = self._shadow, None
        if shadow:
            shadow.kill()
            # Not in the background: a worker's exit waits for no thread.
            Channel(shadow.progress.order_id).notify(self._mounts, Ending.ABANDONED)


def _blocked_clock() -> float:
    """It runs while this thread neither computes nor waits for a core."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as statistics:
            queued = int(statistics.read(100).split()[1]) / 1e9
    except FileNotFoundError:
        queued = 0
    return time.monotonic() - time.thread_time() - queued
