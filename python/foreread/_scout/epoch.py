"""The job's side of one epoch: it forks a scout, checks it against each batch, and replaces or ends it."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import memory, native, process
from .channel import Channel, Ending, in_background, new_id
from .paths import mounts_holding
from .progress import Progress, Stage

if TYPE_CHECKING:
    from .loaders import Loader

# An epoch does without a scout once so many in a row have failed within so many batches each.
MAX_FAILURES = 3
USEFUL_BATCHES = 16
MAX_DATASETS = 256
# The scout sends no signal when it ends, so only a wait with this flag sees it.
WAIT_FOR_ALL = 0x40000000
# The library's exit status on a host that refuses seccomp filters.
CANNOT_CONFINE = 3
REFUSALS = {errno.ENOMEM: Ending.NO_ROOM, errno.EAGAIN: Ending.NO_ROOM, errno.EBUSY: Ending.UNSAFE}


class ForkBudget:
    """Keeps a job that starts an epoch at every step from spending its time on forks."""

    SHARE_OF_TIME = 0.02
    MAX_SECONDS = 2.0
    # After a fork, the job takes a fault at its next write to each page that the scout was given.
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


@dataclass
class History:
    """What earlier scouts found out about a dataset."""

    needs_trial: bool = True
    fruitless_epochs: int = 0
    epochs_to_skip: int = 0


_budget = ForkBudget()
_histories: dict[int, History] = {}


class Epoch:
    def __init__(self, draws: object, dataset_id: int) -> None:
        self.draws = draws
        self.is_wanted = False
        self.is_exhausted = False
        self._owner = os.getpid()
        self._drawn = 0
        self._failures = 0
        self._mounts: list[bytes] = []
        self._progress: Progress | None = None
        self._pid = 0
        self._forked_at = 0
        if len(_histories) >= MAX_DATASETS:
            _histories.clear()
        self._history = _histories.setdefault(dataset_id, History())
        self._is_skipped = self._history.epochs_to_skip > 0
        self._history.epochs_to_skip -= self._is_skipped

    def __del__(self) -> None:
        # Not `contextlib.suppress`: at exit, the module's names may be gone.
        try:
            self.close()
        except Exception:
            pass

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._check_process()
            self._dismiss(Ending.NONE if self.is_exhausted and not self._pid else Ending.ABANDONED)

    def drew(self, batch: Any, loader: Callable[[], Loader]) -> None:
        number = self._drawn
        self._drawn += 1
        if not self.is_wanted or self._is_skipped or os.getpid() != self._owner:
            return
        if self._progress:
            self._progress.drawn = self._drawn
            self._check_process()
        if self._progress and self._progress.contradicts(number, batch):
            self._replace(Ending.WRONG)
        if self.is_wanted and not self._progress and _budget.has_room():
            # Should this fail, it is not tried again.
            self.is_wanted = False
            self._mounts = mounts_holding(os.environb.get(b"FOREREAD_SCOUT", b"").split(b"\n"))
            if self._mounts:
                self._fork(loader(), batch, number)

    def _fork(self, loader: Loader, batch: Any, number: int) -> None:
        progress = Progress.shared()
        progress.drawn, progress.order_id = self._drawn, new_id()
        room = max(0, memory.Memory().share_bytes() - memory.MIN_OWN_BYTES)
        launch = native.Launch(b"\n".join(self._mounts), ctypes.addressof(progress), room)
        # Python seeds this generator anew in a child.
        state = random.getstate()
        try:
            native.fork(launch)
            if not launch.pid:
                random.setstate(state)
                memory.limit_growth(room - launch.inherited_bytes + memory.MIN_OWN_BYTES)
                process.run(self._mounts, progress, loader, batch, number, self._history.needs_trial)
        except native.Refused as refusal:
            self._progress = progress
            self._dismiss(REFUSALS.get(refusal.error_number, Ending.UNSUPPORTED))
        finally:
            if os.getpid() != self._owner:
                os._exit(0)
            if launch.pid:
                self._pid, self._progress, self._forked_at = launch.pid, progress, number
                self.is_wanted = True
            _budget.charge(launch.inherited_bytes if launch.pid else 0)

    def _check_process(self) -> None:
        if not (self._pid and self._progress) or (status := _status(self._pid)) is None:
            return
        self._pid, stage, history = 0, self._progress.stage, self._history
        history.needs_trial &= not (self._progress.is_plain or stage == Stage.TRIAL)
        if stage == Stage.COMPLETE:
            history.fruitless_epochs = 0
        elif stage == Stage.FRUITLESS:
            history.epochs_to_skip = 2**history.fruitless_epochs - 1
            history.fruitless_epochs += 1
            self.is_wanted, self._progress = False, None
        elif stage == Stage.NO_ROOM:
            self.is_wanted = False
            self._dismiss(Ending.NO_ROOM)
        elif os.WIFEXITED(status) and os.WEXITSTATUS(status) == CANNOT_CONFINE:
            history.epochs_to_skip, self.is_wanted = sys.maxsize, False
            self._dismiss(Ending.UNSUPPORTED)
        else:
            has_hung = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM
            self._replace(Ending.HUNG if has_hung else Ending.CRASHED, may_recur=stage != Stage.TRIAL)

    def _replace(self, reason: Ending, may_recur: bool = False) -> None:
        was_useful = self._drawn - self._forked_at > USEFUL_BATCHES and not may_recur
        self._failures = 1 if was_useful else self._failures + 1
        self.is_wanted = self._failures < MAX_FAILURES
        self._dismiss(Ending.ABANDONED if self.is_wanted and not may_recur else reason)

    def _dismiss(self, ending: Ending) -> None:
        pid, progress = self._pid, self._progress
        self._pid, self._progress = 0, None
        # Once it has been waited for, by whomever, its pid may be another's.
        if pid and _status(pid) is None:
            os.kill(pid, signal.SIGKILL)
            in_background(functools.partial(os.waitpid, pid, WAIT_FOR_ALL))
        if progress:
            self._history.needs_trial &= not progress.is_plain
        if progress and ending:
            in_background(functools.partial(Channel(progress.order_id).notify, self._mounts, ending))


def _status(pid: int) -> int | None:
    """`None` while the process runs."""
    try:
        ended, status = os.waitpid(pid, os.WNOHANG | WAIT_FOR_ALL)
    except ChildProcessError:
        return 0
    return status if ended else None
