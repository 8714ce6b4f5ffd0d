"""Sends an order in parts, through the mount itself. `docs/internals/hint-message.md` gives the layout."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import enum
import errno
import os
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .paths import Place

MESSAGE_BYTES = 16_000
# _IOW('F', 0x72, char[16000])
REQUEST = 1 << 30 | MESSAGE_BYTES << 16 | ord("F") << 8 | 0x72
VERSION = 2
LIBC = ctypes.CDLL(None, use_errno=True)
HEADER, READ = struct.Struct("<BBBxQIIQHH"), struct.Struct("<QQIHBx")
IS_RESUMED, WAITS, HAS_DONE = 1, 2, 4
MAX_READ_BYTES = 1 << 30
MAX_TEXT_BYTES = 200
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
    FAILED = 9


class Read(NamedTuple):
    sample: int
    place: Place
    offset: int = 0
    length: int = 0
    """0 for the whole file."""
    is_urgent: bool = False
    """The sender is about to read it too."""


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
    """One order. In the job it keeps no descriptor open, so it holds up no fork and no unmount."""

    def __init__(self, order_id: int, is_resumed: bool = False, stays_open: bool = False) -> None:
        """An open of a mount costs a round trip. With `stays_open` one lasts as long as the process."""
        self._stays_open = stays_open
        self._directories: dict[bytes, int] = {}
        self.order_id = order_id
        self.is_resumed = is_resumed
        self.spread = 0
        """How many samples the loader's workers have in hand at once."""
        self.length = 0
        """About how many samples an epoch has, or 0."""
        self.done: int | None = None
        """The job has read every sample below this. With `None`, the mount goes by its opens."""

    def send(self, reads: Sequence[Read]) -> None:
        for mount in {read.place[0] for read in reads}:
            for part in _parts(read for read in reads if read.place[0] == mount):
                self._post(mount, part)

    def await_urgent(self, mounts: Iterable[bytes]) -> bool:
        """False if a mount has no room for the urgent reads until the job has moved on."""
        try:
            for mount in mounts:
                self._post(mount, _Part(), flags=WAITS)
        except OSError as error:
            return error.errno != errno.ENOSPC
        return True

    def notify(self, mounts: Iterable[bytes], ending: Ending, text: str = "") -> None:
        """With `Ending.NONE`, says that reads are about to follow, or how far the job has come."""
        part = _Part()
        if text:
            part.add_path(text.encode(errors="replace").replace(b"\0", b" ")[:MAX_TEXT_BYTES])
        for mount in mounts:
            try:
                self._post(mount, part, ending)
            except OSError:
                continue  # It may be another user's.

    def _post(self, mount: bytes, part: _Part, ending: Ending = Ending.NONE, flags: int = 0) -> None:
        flags |= (IS_RESUMED if self.is_resumed else 0) | (0 if self.done is None else HAS_DONE)
        sizes = (min(size, 0xFFFF_FFFF) for size in (self.spread, self.length))
        counts = len(part.reads), len(part.paths)
        header = HEADER.pack(VERSION, ending, flags, self.order_id, *sizes, self.done or 0, *counts)
        message = bytearray(
            b"".join([header, *part.reads, b"\0".join(part.paths)]).ljust(MESSAGE_BYTES, b"\0")
        )
        directory = self._directories.get(mount)
        if directory is None:
            directory = os.open(mount, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for pause in BUSY_PAUSES:
                try:
                    _ioctl(directory, message)
                    return
                except BlockingIOError:
                    time.sleep(pause)
        finally:
            if self._stays_open:
                self._directories[mount] = directory
            else:
                os.close(directory)


class _Part:
    """The reads and paths of one message."""

    def __init__(self) -> None:
        self.reads: list[bytes] = []
        self.paths: dict[bytes, int] = {}
        self._room = MESSAGE_BYTES - HEADER.size

    def has_room_for(self, path: bytes) -> bool:
        return READ.size + len(path) < self._room

    def add_path(self, path: bytes) -> int:
        if path not in self.paths:
            self.paths[path] = len(self.paths)
            self._room -= len(path) + 1
        return self.paths[path]

    def add(self, read: Read) -> None:
        length = min(read.length, MAX_READ_BYTES)
        self.reads.append(
            READ.pack(read.sample, read.offset, length, self.add_path(read.place[1]), read.is_urgent)
        )
        self._room -= READ.size


def _ioctl(descriptor: int, message: bytearray) -> None:
    # `fcntl.ioctl` holds the GIL over a buffer this large, which would stop the job's other threads.
    buffer = (ctypes.c_char * len(message)).from_buffer(message)
    if LIBC.ioctl(descriptor, ctypes.c_ulong(REQUEST), buffer) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _parts(reads: Iterable[Read]) -> Iterator[_Part]:
    part = _Part()
    for read in reads:
        path = read.place[1]
        if part.reads and not part.has_room_for(path):
            yield part
            part = _Part()
        if path and part.has_room_for(path):
            part.add(read)
    if part.reads:
        yield part
