"""Calls the dataset to see what it reads in a mount, and stops it where it would have to wait."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from . import native
from .file_types import LARGE_BYTES, FileTypes, size_of
from .native import PROCEED, REFUSE, WATCH, Request, Touch
from .paths import Locator, Place
from .probes import Probes, extension
from .progress import Progress, Stage
from .stopping import Stopped, Stopper
from .stops import Stops

# A job's code may be on the mount too, and be imported late.
CODE = (b".py", b".pyc", b".so")
MAX_FILES_OF_A_CALL = 4096
MAX_READY_FILES = 1 << 16
# A call gets this long after each file that it is let past.
DECODE_SECONDS = 5
MAX_PATIENCE = 16
# So many frames tell one stop from another.
STOP_FRAMES = 6


class Reach(enum.Enum):
    """How far a call is let run."""

    FIRST_FILE = enum.auto()
    """To its first open of a file that is read whole. It waits for all else."""
    LAST_STOP = enum.auto()
    """Past such opens, until one that is known to be the last. It stops at all else that has not arrived."""
    AUDIT = enum.auto()
    """The same, but past every such open."""
    TRIAL = enum.auto()
    """To its end, with the real files."""
    SHADOW = enum.auto()
    """To its end, with a stand-in for each file that is read whole."""


@dataclass
class Caution:
    """What a scout avoids, because it cost an earlier one dear."""

    may_decode: bool = True
    names_early: bool = True
    """It names first files before it knows that they are not drawn at random."""
    patience: int = 0
    """A call waits for real bytes in so many of the first places that it reads."""

    def increase(self, progress: Progress) -> bool:
        """Returns whether that may save the next scout."""
        if self.patience < progress.cold_place <= MAX_PATIENCE:
            self.patience = progress.cold_place
        elif self.may_decode and progress.stage == Stage.DECODING:
            self.may_decode = False
        else:
            return False
        return True


@dataclass
class Call:
    reach: Reach
    opened: list[Place] = field(default_factory=list)
    """The files that it reads whole. In a trial, all that it opened."""
    passed: list[Hashable] = field(default_factory=list)
    """The stop at each of those that it was let past."""
    cold_open: Place | None = None
    """A file of records, at whose open it was stopped."""
    touches: list[Touch] = field(default_factory=list)
    is_cut: bool = False
    """It has gone without something, so what it does next means nothing."""
    error: str = ""
    end: Hashable = None
    """Where it raised an exception, if it did."""


class DryRun:
    def __init__(self, mounts: list[bytes], progress: Progress, caution: Caution) -> None:
        self.types = FileTypes()
        self.stops = Stops()
        self.shared: set[Place] = set()
        """Files that every call reads whole. They are really opened, and not reported."""
        self.most_files = MAX_FILES_OF_A_CALL if caution.may_decode else 1
        """A call is stopped at this many whole files."""
        self.draws_files = False
        """Those after them are drawn at random."""
        self.place_of = functools.lru_cache(MAX_READY_FILES)(self._place_of)
        self._progress = progress
        self._patience = caution.patience
        self._ready: set[Place] = set()
        self._locator = Locator(mounts)
        self._probes = Probes()
        self._stopper = Stopper()
        self._call: Call | None = None
        self._answering: set[int] = set()
        # Each thread's latest, which has to outlast its request.
        self._substitutes: dict[int, bytes] = {}
        native.set_judge(self._judge)
        sys.addaudithook(self._audit)
        self.hear_of_cold_reads()

    def hear_of_cold_reads(self) -> None:
        """It takes the handler of a signal, which the job's own code may replace."""
        native.report_cold_reads(
            self._on_cold_read, ctypes.addressof(self._progress) + Progress.cold_place.offset
        )

    def run(self, work: Callable[[], object], reach: Reach) -> Call:
        call = self._call = Call(reach)
        native.begin_call(
            self._patience if reach in (Reach.LAST_STOP, Reach.AUDIT) else native.ALWAYS_PATIENT
        )
        error = self._stopper.run(work)
        self._call = None
        call.touches = native.end_call()
        self._progress.stage = Stage.NAMING
        if error:
            call.end = _end_of(error)
            if not call.is_cut:
                call.error = f"{type(error).__name__}: {error.args[0] if error.args else ''}"
        return call

    def mark_ready(self, place: Place) -> None:
        """Lets later calls open a file of records."""
        if len(self._ready) >= MAX_READY_FILES:
            self._ready.clear()
        self._ready.add(place)

    def _place_of(self, file: int) -> Place | None:
        return self._locator.locate(native.path_of(file))

    def _on_cold_read(self, _signal: int, frame: FrameType | None) -> None:
        if call := self._call:
            native.cut_call()
            # Code that handles the failure may be releasing a lock. It is stopped only if it reads again.
            if call.is_cut or sys.exc_info()[0] is None:
                self._stopper.stop(frame)
            call.is_cut = True

    def _judge(self, request: Request) -> int:
        thread = threading.get_ident()
        if thread in self._answering:
            return PROCEED
        self._answering.add(thread)
        try:
            place = self._locator.locate(request.path())
            if not place or place in self.shared or place[1].endswith(CODE):
                return PROCEED
            # Above this frame is the library's callback, and then the code that it interrupted.
            frame = sys._getframe(1).f_back
            verdict, path = (
                self._answer_open(place, frame) if request.is_open else self._answer_probe(place, request)
            )
        finally:
            self._answering.discard(thread)
        if verdict == REFUSE:
            self._stopper.stop(frame)
        elif path:
            request.substitute = self._substitutes[thread] = path
        return verdict

    def _answer_open(self, place: Place, frame: FrameType | None) -> tuple[int, bytes | None]:
        call, watched = self._call, (WATCH, os.path.join(*place))
        if call is None:
            return watched
        if call.is_cut:
            return REFUSE, None
        if call.reach == Reach.TRIAL:
            self._note(call, place)
            self._let_decode()
            self.mark_ready(place)
            return watched
        file_type = self.types.of(place)
        if not file_type.is_whole:
            if place in self._ready or call.reach in (Reach.FIRST_FILE, Reach.SHADOW):
                return watched
            call.cold_open = place
        elif call.reach == Reach.SHADOW:
            self._note(call, place)
            self.types.keep_stand_in(place)
            return PROCEED, file_type.stand_in
        elif self._may_pass(call, place, frame):
            self._let_decode()
            return PROCEED, file_type.stand_in
        call.is_cut = True
        native.cut_call()
        return REFUSE, None

    def _may_pass(self, call: Call, place: Place, frame: FrameType | None) -> bool:
        if not self._note(call, place):
            return True
        if call.reach == Reach.FIRST_FILE or len(call.opened) >= self.most_files:
            return False
        stop = len(call.opened), _stack_of(frame)
        if call.reach == Reach.LAST_STOP and self.stops.tail(stop) is not None:
            return False
        call.passed.append(stop)
        return True

    def _note(self, call: Call, place: Place) -> bool:
        # Some readers open a file twice.
        is_new = call.opened[-1:] != [place] and len(call.opened) < MAX_FILES_OF_A_CALL
        if is_new:
            call.opened.append(place)
        return is_new

    def _let_decode(self) -> None:
        self._progress.stage = Stage.DECODING
        signal.alarm(DECODE_SECONDS)

    def _answer_probe(self, place: Place, request: Request) -> tuple[int, bytes | None]:
        file_type = self.types.known(place)
        if self._call is None or self._call.reach == Reach.TRIAL or (file_type and not file_type.is_whole):
            return PROCEED, None
        example, is_file = self._probes.example_for(os.path.join(*place))
        # A reader may go by the size that it is told.
        stand_in = file_type.stand_in if file_type and is_file and request.follows_links else None
        return PROCEED, stand_in or example

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """No program is ever started, but one such as ffmpeg is taken to read the files that it is given."""
        if event != "subprocess.Popen" or not (call := self._call):
            return
        self._answering.add(threading.get_ident())
        try:
            words = [os.fsencode(word) for word in arguments[1][1:]]
            paths = [os.path.join(os.getcwdb(), word) for word in words if extension(word)]
            places = list(filter(None, map(self._locator.locate, paths)))
            for place in places:
                if not self.types.known(place):
                    self.types.of(place).is_whole = size_of(place) <= LARGE_BYTES
                if self.types.of(place).is_whole:
                    self._note(call, place)
        finally:
            self._answering.discard(threading.get_ident())
        # Any other fails to start, which a library that asks `uname` as it is imported can bear.
        if places:
            call.is_cut = True
            raise Stopped


def _stack_of(frame: FrameType | None) -> Hashable:
    """It goes by positions alone, since each look at a frame's code would call the audit hook."""
    stack: list[tuple[int, int]] = []
    while frame and len(stack) < STOP_FRAMES:
        stack.append((frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return tuple(stack)


def _end_of(error: BaseException) -> Hashable:
    stack, entry = [], error.__traceback__
    while entry:
        stack.append((entry.tb_lineno, entry.tb_lasti))
        entry = entry.tb_next
    # The frames may hold a file open, or mapped.
    error.__traceback__ = None
    return type(error).__name__, tuple(stack[-STOP_FRAMES:])
