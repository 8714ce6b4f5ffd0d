"""Stops a call of the dataset from a signal handler, which cannot raise into the code that it interrupts.

A trace function can: it raises as soon as Python code of the call goes on.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


class Stopped(BaseException):
    """Not an `Exception`, so that most retry loops let it through."""


class Stopper:
    def __init__(self) -> None:
        self.is_stopping = False
        self._has_raised = False
        # The dataset catches everything and tries again. So it is stopped at every line, clean-up and all.
        self._is_stubborn = False
        self._caller: FrameType | None = None

    def run(self, work: Callable[[], object]) -> BaseException | None:
        """Calls `work`, and returns what it raised."""
        self._caller = sys._getframe()
        raised = None
        try:
            work()
        except BaseException as error:
            raised = error
        self._caller = None
        if self.is_stopping:
            sys.settrace(None)
            self.is_stopping = self._has_raised = False
        return raised

    def stop(self, frame: FrameType | None) -> None:
        """Ends the present `run`, whose innermost frame is `frame`."""
        if not self._caller:
            return
        self.is_stopping = True
        self._is_stubborn |= self._has_raised
        frames = []
        while frame and frame is not self._caller:
            frames.append(frame)
            frame = frame.f_back
        # Another thread's frames do not lead to the caller. The failure of its open will.
        if frame:
            for each in frames if self._is_stubborn else frames[:1]:
                if not isinstance(each.f_trace, _Persistent):
                    self._arm(each)

    def _arm(self, frame: FrameType) -> None:
        if self._is_stubborn:
            frame.f_trace = _Persistent(self._raise_at_lines, functools.partial(self._rearm, frame))
        else:
            # At the next line, a `with` block might have been left without its exit.
            frame.f_trace, frame.f_trace_opcodes = self._raise, True
        sys.settrace(_ignore)

    def _rearm(self, frame: FrameType) -> None:
        if self.is_stopping and self._caller:
            self._arm(frame)

    def _raise(self, frame: FrameType, event: str, _: object) -> Any:
        self._has_raised = True
        raise Stopped

    def _raise_at_lines(self, rearm: Any, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            raise Stopped
        if event == "return":
            frame.f_trace.is_spent = True  # type: ignore[union-attr]
            frame.f_trace = None


class _Persistent(functools.partial):  # type: ignore[type-arg]
    """Python drops a trace function that raises, and turns tracing off. This one then puts itself back."""

    is_spent = False

    def __del__(self) -> None:
        if not self.is_spent:
            self.args[0]()


def _ignore(frame: FrameType, event: str, _: object) -> None:
    return None
