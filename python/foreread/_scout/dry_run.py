"""Calls the dataset to see which files of a mount it opens, and stops it before it reads them."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import native
from .paths import Locator, Place
from .probes import Probes, extension
from .stopping import Stopped, Stopper

# A job's code may be on the mount too, and be imported late.
CODE = (b".py", b".pyc", b".so")
MAX_FILES_OF_A_CALL = 4096
# A trial gets this long after each of its opens.
TRIAL_SECONDS = 3


class DryRun:
    def __init__(self, mounts: list[bytes]) -> None:
        self.shared: set[Place] = set()
        """Files that every call opens. They are really opened, and not reported."""
        self.stand_ins: list[tuple[bytes, bytes]] = []
        """The extension of each file that a call opens before it is stopped, and the path of a copy."""
        self._locator = Locator(mounts)
        self._probes = Probes()
        self._stopper = Stopper()
        self._opened: list[Place] | None = None
        self._is_trial = False
        self._answering: set[int] = set()
        self._substitutes: dict[int, bytes] = {}
        native.set_judge(self._answer)
        sys.addaudithook(self._audit)

    def files_of(self, work: Callable[[], object]) -> list[Place]:
        opened = self._opened = []
        self._stopper.run(work)
        self._opened = None
        return opened

    def trial(self, work: Callable[[], object]) -> list[Place]:
        """Lets `work` read its files, and run to its end."""
        self._is_trial = True
        signal.alarm(TRIAL_SECONDS)
        opened = self.files_of(work)
        self._is_trial = False
        return opened

    def _answer(self, call: native.Request) -> int:
        if self._opened is None or threading.get_ident() in self._answering:
            return native.PROCEED
        with self._own_calls():
            place = self._locator.locate(call.path())
            if not place or place in self.shared or place[1].endswith(CODE):
                return native.PROCEED
            if not call.is_open:
                return native.PROCEED if self._is_trial else self._probe(call, place)
            if not self._stopper.is_stopping:
                self._note(place)
                if self._is_trial:
                    signal.alarm(TRIAL_SECONDS)
                    return native.PROCEED
                if stand_in := self._stand_in(place):
                    return self._redirect(call, stand_in)
        # Above this frame are the signal handler's, and then the code that it interrupted.
        self._stopper.stop(sys._getframe(1).f_back)
        return native.REFUSE

    def _redirect(self, call: native.Request, path: bytes) -> int:
        # The path has to outlast the request.
        call.substitute = self._substitutes[threading.get_ident()] = path
        return native.PROCEED

    @contextlib.contextmanager
    def _own_calls(self) -> Iterator[None]:
        self._answering.add(threading.get_ident())
        try:
            yield
        finally:
            self._answering.discard(threading.get_ident())

    def _note(self, place: Place) -> None:
        opened = self._opened
        # Some readers open a file twice.
        if opened is not None and opened[-1:] != [place] and len(opened) < MAX_FILES_OF_A_CALL:
            opened.append(place)

    def _probe(self, call: native.Request, place: Place) -> int:
        example, is_file = self._probes.example_for(os.path.join(*place))
        # A reader may go by the size that it is told.
        stand_in = self._stand_in(place) if is_file and call.follows_links else None
        return self._redirect(call, stand_in or example)

    def _stand_in(self, place: Place) -> bytes | None:
        """What the call reads in place of the file that it has just opened, or is about to."""
        opened = self._opened or []
        position = len(opened) - (opened[-1:] == [place])
        if position >= len(self.stand_ins):
            return None
        wanted = extension(place[1])
        alike = (path for its, path in [self.stand_ins[position], *self.stand_ins] if its == wanted)
        return next(alike, self.stand_ins[position][1])

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """No program is ever started, but one such as ffmpeg is taken to open the files that it is given."""
        if event == "subprocess.Popen" and self._opened is not None:
            with self._own_calls():
                words = [os.fsencode(word) for word in arguments[1][1:]]
                paths = [os.path.join(os.getcwdb(), word) for word in words if extension(word)]
                for place in filter(None, map(self._locator.locate, paths)):
                    self._note(place)
            raise Stopped
