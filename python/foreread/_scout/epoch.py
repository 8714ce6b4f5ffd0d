"""The job's side of one epoch: it forks a scout, checks it against each batch, and replaces or ends it."""

from __future__ import annotations

import errno
import functools
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import forks, native, process
from .channel import Channel, Ending, in_background
from .dry_run import Caution
from .paths import scouted_mounts
from .progress import Progress, Stage

if TYPE_CHECKING:
    from .loaders import Loader

# An epoch does without a scout once so many in a row have failed within so many batches each.
MAX_FAILURES = 3
USEFUL_BATCHES = 16
MAX_DATASETS = 256
# The library's exit status on a host that refuses seccomp filters.
CANNOT_CONFINE = 3
REFUSALS = {errno.ENOMEM: Ending.NO_ROOM, errno.EAGAIN: Ending.NO_ROOM, errno.EBUSY: Ending.UNSAFE}


@dataclass
class History:
    """What earlier scouts found out about a dataset."""

    caution: Caution = field(default_factory=Caution)
    fruitless_epochs: int = 0
    epochs_to_skip: int = 0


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
        self._scout: forks.Copy | None = None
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
        if os.getpid() == self._owner and (scout := self._scout):
            self._history.caution.names_early = (
                not scout.progress.wants_shadows or scout.progress.steady_files > 0
            )
            self._check_process(scout)
            is_over = self.is_exhausted and scout.status() is not None
            self._dismiss(Ending.NONE if is_over else Ending.ABANDONED)

    def drew_past_end(self) -> None:
        """A loader with workers tries to draw again for each batch that it still hands out."""
        self.is_exhausted = True
        self._drawn += 1
        if self._scout and os.getpid() == self._owner:
            self._scout.progress.drawn = self._drawn

    def drew(self, batch: Any, loader: Callable[[], Loader]) -> None:
        number = self._drawn
        self._drawn += 1
        if not self.is_wanted or self._is_skipped or os.getpid() != self._owner:
            return
        if self._scout:
            self._scout.progress.drawn = self._drawn
            self._check_process(self._scout)
        if self._scout and self._scout.progress.contradicts(number, batch):
            self._replace(Ending.WRONG)
        if self.is_wanted and not self._scout and forks.budget.has_room():
            # Should this fail, it is not tried again.
            self.is_wanted = False
            self._mounts = scouted_mounts()
            if self._mounts:
                self._fork(loader(), batch, number)

    def _fork(self, loader: Loader, batch: Any, number: int) -> None:
        progress = Progress.shared(is_for_workers=loader.workers > 0)
        progress.drawn = self._drawn
        self._scout, self._forked_at = forks.Copy(progress), number
        life = functools.partial(
            process.run, self._mounts, progress, loader, batch, number, self._history.caution
        )
        try:
            self._scout.start(self._mounts, life)
            self.is_wanted = True
        except native.Refused as refusal:
            self._dismiss(REFUSALS.get(refusal.error_number, Ending.UNSUPPORTED))

    def _check_process(self, scout: forks.Copy) -> None:
        if (status := scout.status()) is None:
            return
        stage, history = scout.progress.stage, self._history
        if stage == Stage.COMPLETE:
            history.fruitless_epochs = 0
        elif stage == Stage.FRUITLESS:
            history.epochs_to_skip = 2**history.fruitless_epochs - 1
            history.fruitless_epochs += 1
            self.is_wanted, self._scout = False, None
        elif stage == Stage.NO_ROOM:
            self.is_wanted = False
            self._dismiss(Ending.NO_ROOM)
        elif os.WIFEXITED(status) and os.WEXITSTATUS(status) == CANNOT_CONFINE:
            history.epochs_to_skip, self.is_wanted = sys.maxsize, False
            self._dismiss(Ending.UNSUPPORTED)
        elif history.caution.increase(scout.progress):
            self._dismiss(Ending.ABANDONED)
        else:
            has_hung = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM
            self._replace(Ending.HUNG if has_hung else Ending.CRASHED, may_recur=True)

    def _replace(self, reason: Ending, may_recur: bool = False) -> None:
        was_useful = self._drawn - self._forked_at > USEFUL_BATCHES and not may_recur
        self._failures = 1 if was_useful else self._failures + 1
        self.is_wanted = self._failures < MAX_FAILURES
        self._dismiss(Ending.ABANDONED if self.is_wanted and not may_recur else reason)

    def _dismiss(self, ending: Ending) -> None:
        scout, self._scout = self._scout, None
        if scout:
            scout.kill()
        if scout and ending:
            in_background(functools.partial(Channel(scout.progress.order_id).notify, self._mounts, ending))
