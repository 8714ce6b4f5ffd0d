"""Calls the scout's library, whose source is in `scout/`. `foreread run` puts it beside this file."""

from __future__ import annotations

import _imp
import ctypes
import errno
import functools
import os
import signal
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

LIBRARY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libscout.so")
AT_FDCWD, MFD_CLOEXEC = -100, 1
# A judge's verdicts.
REFUSE, PROCEED, WATCH = 0, 1, 2

ALWAYS_PATIENT = 0xFFFF_FFFF
MAX_TOUCHES, PATH_MAX = 4096, 4096


class Refused(Exception):
    """There can be no scout. It is no `OSError`, which the job's own signal handler may raise."""

    def __init__(self, error_number: int = errno.ENOSYS) -> None:
        self.error_number = error_number


class Launch(ctypes.Structure):
    _fields_ = (
        ("mounts", ctypes.c_char_p),
        ("shared_address", ctypes.c_size_t),
        ("room_bytes", ctypes.c_uint64),
        ("after_fork", ctypes.c_void_p),
        ("inherited_bytes", ctypes.c_uint64),
        ("pid", ctypes.c_int32),
    )


class Request(ctypes.Structure):
    """A system call that names a path, and has not been made."""

    _fields_ = (
        ("given", ctypes.c_char_p),
        ("directory", ctypes.c_int32),
        ("is_open", ctypes.c_bool),
        ("follows_links", ctypes.c_bool),
        ("substitute", ctypes.c_char_p),
    )

    def path(self) -> bytes:
        given: bytes = self.given
        if given.startswith(b"/"):
            return given
        is_from_cwd = self.directory == AT_FDCWD
        start = os.getcwdb() if is_from_cwd else os.readlink(b"/proc/self/fd/%d" % self.directory)
        return start + b"/" + given


class Touch(NamedTuple):
    """A run of bytes in a mount that a call read one after another."""

    file: int
    cold_reads: int
    """How many of its reads or faults went without their bytes."""
    start: int
    end: int
    cold_start: int
    """Where the first of those began."""


_TOUCH = struct.Struct("IIQQQ")
_touches = ctypes.create_string_buffer(MAX_TOUCHES * _TOUCH.size)
_judges: list[Callable[[Request], int]] = []


def _judge(address: int) -> int:
    try:
        return _judges[-1](Request.from_address(address))
    except BaseException:
        return REFUSE


# It is made before the fork, since some hosts keep a callback's code in shared memory.
_JUDGE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(_judge)


@functools.cache
def _library() -> Any:
    """Its calls keep the GIL."""
    # With no GIL, a fork would catch other threads in the middle of a step.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise Refused
    try:
        library = ctypes.PyDLL(LIBRARY)
    except OSError:
        library = _load_from_memory()
    # It is empty on a machine whose system calls it does not know.
    if not hasattr(library, "scout_fork"):
        raise Refused
    library.scout_end_call.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    library.scout_mark_arrived.argtypes = (ctypes.c_uint32, ctypes.c_uint64, ctypes.c_uint64)
    library.scout_path_of.argtypes = (ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t)
    return library


def _load_from_memory() -> ctypes.PyDLL:
    """Many clusters mount their temporary directory with `noexec`."""
    try:
        descriptor = ctypes.CDLL(None).memfd_create(b"libscout.so", MFD_CLOEXEC)
        # The descriptor stays open, or the loader would take the next library of this path for this one.
        with open(descriptor, "wb", closefd=False) as copy, open(LIBRARY, "rb") as file:
            copy.write(file.read())
        return ctypes.PyDLL(f"/proc/self/fd/{descriptor}")
    except (AttributeError, OSError, ValueError) as error:
        raise Refused from error


def fork(launch: Launch) -> None:
    """Returns in the job, with `launch.pid` set, and in the confined scout. Neither runs a C fork handler."""
    library = _library()
    launch.after_fork = ctypes.cast(ctypes.pythonapi.PyOS_AfterFork_Child, ctypes.c_void_p)
    try:
        # As in `os.fork`. No call comes before its release, since an interrupt may be raised after any.
        _imp.acquire_lock()
        result = library.scout_fork(ctypes.byref(launch))
    finally:
        try:
            _imp.release_lock()
        except RuntimeError:
            pass  # Python has released the scout's.
    if result < 0:
        raise Refused(-result)


def set_judge(judge: Callable[[Request], int]) -> None:
    _judges.append(judge)
    _library().scout_set_judge(_JUDGE)


def report_cold_reads(handler: Callable[[int, Any], None], cold_place_address: int) -> None:
    """A fault may interrupt Python itself, so `handler` runs afterwards, as a signal's does."""
    signal.signal(signal.SIGINT, handler)
    # The signal is only simulated. A real Ctrl-C is the job's.
    ctypes.CDLL(None).signal(signal.SIGINT, ctypes.c_void_p(signal.SIG_IGN))
    _library().scout_report_cold_reads(
        ctypes.pythonapi.PyErr_SetInterrupt, ctypes.c_void_p(cold_place_address)
    )


def begin_call(patience: int) -> None:
    """The call waits for cold bytes in the first `patience` places that it reads."""
    _library().scout_begin_call(patience)


def cut_call() -> None:
    _library().scout_cut_call()


def end_call() -> list[Touch]:
    count = _library().scout_end_call(_touches, MAX_TOUCHES)
    return [Touch(*_TOUCH.unpack_from(_touches, i * _TOUCH.size)) for i in range(count)]


def mark_arrived(file: int, start: int, end: int) -> None:
    _library().scout_mark_arrived(file, start, end - start)


def path_of(file: int) -> bytes:
    buffer = ctypes.create_string_buffer(PATH_MAX)
    length = _library().scout_path_of(file, buffer, PATH_MAX)
    return buffer.raw[:length]


def memory_file() -> int:
    return int(_library().scout_memory_file())
