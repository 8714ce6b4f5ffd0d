"""Sends an order in parts, through the mount itself. `sidecar/src/scout/message.rs` reads them."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import enum
import os
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from .paths import Place

MESSAGE_BYTES = 16_000
# _IOW('F', 0x72, char[16000])
REQUEST = 1 << 30 | MESSAGE_BYTES << 16 | ord("F") << 8 | 0x72
VERSION = 1
LIBC = ctypes.CDLL(None, use_errno=True)
HEADER = struct.Struct("<BB?xQII")
# The mount turns a message away while this user has too many in progress.
BUSY_PAUSES = (0.01, 0.05, 0.2, 1, 0)


class Ending(enum.IntEnum):
    NONE = 0
    COMPLETE = 1
    ABANDONED = 2
    WRONG = 3
    CRASHED = 4
    HUNG = 5
    UNSUPPORTED = 6
    NO_ROOM = 7
    UNSAFE = 8


def new_id() -> int:
    # Not from `random`, whose state is the job's.
    return int.from_bytes(os.urandom(7), "little")


def in_background(work: Callable[[], object]) -> None:
    """For the job's own process, which never waits for a mount on a hint's account. Safe in a finalizer."""
    has_started = _thread.allocate_lock()

    def run() -> None:
        has_started.release()
        with contextlib.suppress(Exception):
            work()

    # A thread that first runs while Python exits can crash it.
    if not sys.is_finalizing():
        with contextlib.suppress(RuntimeError):
            has_started.acquire()
            _thread.start_new_thread(run, ())
            has_started.acquire(timeout=1)


class Channel:
    """One order. It keeps no descriptor open, so it holds up no fork and no unmount."""

    def __init__(self, order_id: int, is_resumed: bool = False) -> None:
        self.order_id = order_id
        self.is_resumed = is_resumed
        self.spread = 0
        """How many files the loader's workers have in hand at once."""
        self.length = 0
        """About how many files an epoch has, or 0."""

    def send(self, places: Sequence[Place]) -> None:
        for mount in {mount for mount, _ in places}:
            for part in _parts(path for its, path in places if its == mount):
                self._post(mount, Ending.NONE, part)

    def notify(self, mounts: Iterable[bytes], ending: Ending) -> None:
        """With `Ending.NONE`, says that files are about to follow."""
        for mount in mounts:
            try:
                self._post(mount, ending, b"")
            except OSError:
                continue  # It may be another user's.

    def _post(self, mount: bytes, ending: Ending, paths: bytes) -> None:
        sizes = (min(size, 0xFFFF_FFFF) for size in (self.spread, self.length))
        header = HEADER.pack(VERSION, ending, self.is_resumed, self.order_id, *sizes)
        message = bytearray((header + paths).ljust(MESSAGE_BYTES, b"\0"))
        directory = os.open(mount, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for pause in BUSY_PAUSES:
                try:
                    _ioctl(directory, message)
                    return
                except BlockingIOError:
                    time.sleep(pause)
        finally:
            os.close(directory)


def _ioctl(descriptor: int, message: bytearray) -> None:
    # `fcntl.ioctl` holds the GIL over a buffer this large, which would stop the job's other threads.
    buffer = (ctypes.c_char * len(message)).from_buffer(message)
    if LIBC.ioctl(descriptor, ctypes.c_ulong(REQUEST), buffer) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _parts(paths: Iterable[bytes]) -> Iterator[bytes]:
    room, part = MESSAGE_BYTES - HEADER.size, bytearray()
    for path in paths:
        if len(part) + len(path) >= room and part:
            yield bytes(part)
            part.clear()
        if 0 < len(path) < room:
            part += path + b"\0"
    if part:
        yield bytes(part)
