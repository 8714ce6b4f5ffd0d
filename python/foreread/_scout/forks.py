"""Starts and ends a confined copy of this process, within budgets of time and memory."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import random
import signal
import sys
import time
from collections.abc import Callable

from . import memory, native
from .channel import in_background, new_id
from .progress import Progress

# SIGALRM ends a copy that spends this long on one step.
HANG_SECONDS = 10
# A copy sends no signal when it ends, so only a wait with this flag sees it.
WAIT_FOR_ALL = 0x40000000


class ForkBudget:
    """Keeps a job that starts an epoch at every step from spending its time on forks."""

    SHARE_OF_TIME = 0.02
    MAX_SECONDS = 2.0
    # After a fork, the job takes a fault at its next write to each page that the copy was given.
    SECONDS_FOR_A_BYTE = 0.25 / (1 << 30)

    def __init__(self) -> None:
        self._seconds, self._as_of = self.MAX_SECONDS, time.monotonic()

    def has_room(self) -> bool:
        now = time.monotonic()
        self._seconds = min(self.MAX_SECONDS, self._seconds + (now - self._as_of) * self.SHARE_OF_TIME)
        self._as_of = now
        return self._seconds > 0

    def charge(self, inherited_bytes: int) -> None:
        """For the time since `has_room`."""
        self._seconds -= time.monotonic() - self._as_of + inherited_bytes * self.SECONDS_FOR_A_BYTE


budget = ForkBudget()


class Copy:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        progress.order_id = new_id()
        self._launch = native.Launch(shared_address=ctypes.addressof(progress))
        self._status: int | None = None

    @property
    def pid(self) -> int:
        """0 until it has started."""
        return int(self._launch.pid)

    def start(self, mounts: list[bytes], life: Callable[[], None], siblings: int = 1) -> None:
        """The copy runs `life`. `siblings` of a rank may each start one. Raises `native.Refused`."""
        launch, owner = self._launch, os.getpid()
        room = max(0, memory.Memory().share_bytes() // siblings - memory.MIN_OWN_BYTES)
        launch.mounts, launch.room_bytes = b"\n".join(mounts), room
        # Python seeds this generator anew in a child.
        state = random.getstate()
        try:
            native.fork(launch)
            if not launch.pid:
                sys.settrace(None)
                sys.setprofile(None)
                _make_errors_cheap()
                # The job's garbage may have finalizers.
                gc.freeze()
                expect_progress()
                random.setstate(state)
                memory.limit_growth(room - launch.inherited_bytes + memory.MIN_OWN_BYTES)
                life()
        finally:
            if os.getpid() != owner:
                os._exit(0)
            budget.charge(launch.inherited_bytes if launch.pid else 0)

    def status(self) -> int | None:
        """As `os.waitpid` gives it, or `None` while the copy runs."""
        if self._status is None:
            try:
                ended, status = os.waitpid(self.pid, os.WNOHANG | WAIT_FOR_ALL) if self.pid else (True, 0)
            except ChildProcessError:
                ended, status = True, 0
            self._status = status if ended else None
        return self._status

    def kill(self) -> None:
        # Once it has been waited for, by whomever, its pid may be another's.
        if self.status() is None:
            self._status = signal.SIGKILL
            os.kill(self.pid, signal.SIGKILL)
            in_background(functools.partial(os.waitpid, self.pid, WAIT_FOR_ALL))


def _make_errors_cheap() -> None:
    """Nearly every call of the dataset ends in one, which nobody reads."""
    sys.excepthook = lambda *_: None
    sys.unraisablehook = lambda _: None
    # C code stamps its errors with the time, and libc then asks about the zone's file unless this is set.
    os.environ.setdefault("TZ", ":/etc/localtime")


def expect_progress() -> None:
    """In a copy: it is ended as hung unless this is called again in time."""
    signal.alarm(HANG_SECONDS)


def expect_wait() -> None:
    """In a copy: a slow job or a slow mount is no hang."""
    signal.alarm(0)
