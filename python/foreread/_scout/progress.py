"""The memory that a job shares with its scout: how far each has come, and what the scout expects."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import mmap
import operator
import os
import pickle
from typing import Any

from . import native

# The scout is never this many batches ahead.
MAX_BATCHES_AHEAD = 1 << 13
# Its latest batches are kept for the workers' shadows, unless one is larger than a slot.
BATCH_SLOTS, SLOT_BYTES = 1024, 8 << 10


class Stage(enum.IntEnum):
    STARTING = 0
    DECODING = 1
    """A call has been let past a file that it opened."""
    NAMING = 2
    COMPLETE = 3
    FRUITLESS = 4
    """The dataset opens nothing that is worth fetching from a mount."""
    NO_ROOM = 5


class Slot(ctypes.Structure):
    # `count` is one more than the batch's number.
    _fields_ = (("count", ctypes.c_int64), ("pickled", ctypes.c_ubyte * SLOT_BYTES))


class Progress(ctypes.Structure):
    _fields_ = (
        ("drawn", ctypes.c_int64),
        ("scouted", ctypes.c_int64),
        ("order_id", ctypes.c_int64),
        ("stage", ctypes.c_int64),
        # The place, counted from 1, in which the call that ended the scout went without its bytes.
        ("cold_place", ctypes.c_uint32),
        # The dataset draws files at random, after so many that the scout names.
        ("wants_shadows", ctypes.c_int64),
        ("steady_files", ctypes.c_int64),
        # A worker knows its loader by this.
        ("base_seed", ctypes.c_uint64),
        ("digests", ctypes.c_int64 * MAX_BATCHES_AHEAD),
        ("slots", Slot * BATCH_SLOTS),
    )

    @classmethod
    def shared(cls, is_for_workers: bool = False) -> Progress:
        """Workers find it among the job's descriptors, however they were started."""
        size, descriptor = ctypes.sizeof(cls), -1
        if is_for_workers:
            with contextlib.suppress(native.Refused):
                descriptor = native.memory_file()
        if descriptor < 0:
            return cls.from_buffer(mmap.mmap(-1, size))
        try:
            os.ftruncate(descriptor, size)
            return cls.from_buffer(mmap.mmap(descriptor, size))
        finally:
            os.close(descriptor)

    def publish(self, number: int, batch: object) -> None:
        slot = self.slots[number % BATCH_SLOTS]
        slot.count = 0
        with contextlib.suppress(Exception):
            if len(pickled := pickle.dumps(batch)) <= SLOT_BYTES:
                ctypes.memmove(slot.pickled, pickled, len(pickled))
                slot.count = number + 1

    def expect(self, number: int, batch: object) -> None:
        self.digests[number % MAX_BATCHES_AHEAD] = digest(batch)
        self.scouted = number + 1

    def contradicts(self, number: int, batch: object) -> bool:
        return bool(number < self.scouted and self.digests[number % MAX_BATCHES_AHEAD] != digest(batch))


def digest(key: Any) -> int:
    """The same for equal keys in a process and its fork. Objects of other types all count as equal."""
    if isinstance(key, (int, str, bytes)):
        return hash(key)
    if isinstance(key, (list, tuple, range)):
        return hash(tuple(map(digest, key)))
    if isinstance(key, dict):
        return digest(list(key.values()))
    if hasattr(type(key), "tolist"):
        return digest(key.tolist())
    return hash(operator.index(key)) if hasattr(type(key), "__index__") else 0
