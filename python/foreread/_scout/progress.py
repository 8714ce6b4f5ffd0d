"""The memory that a job shares with its scout: how far each has come, and what the scout expects."""

from __future__ import annotations

import ctypes
import enum
import mmap
import operator
from typing import Any

# The scout is never this many batches ahead.
MAX_BATCHES_AHEAD = 1 << 13


class Stage(enum.IntEnum):
    STARTING = 0
    TRIAL = 1
    NAMING = 2
    COMPLETE = 3
    FRUITLESS = 4
    """The dataset opens nothing that is worth fetching from a mount."""
    NO_ROOM = 5


class Progress(ctypes.Structure):
    _fields_ = (
        ("drawn", ctypes.c_int64),
        ("scouted", ctypes.c_int64),
        ("order_id", ctypes.c_int64),
        ("stage", ctypes.c_int64),
        ("is_plain", ctypes.c_int64),
        ("digests", ctypes.c_int64 * MAX_BATCHES_AHEAD),
    )

    @classmethod
    def shared(cls) -> Progress:
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def expect(self, number: int, batch: object) -> None:
        self.digests[number % MAX_BATCHES_AHEAD] = _digest(batch)
        self.scouted = number + 1

    def contradicts(self, number: int, batch: object) -> bool:
        return bool(number < self.scouted and self.digests[number % MAX_BATCHES_AHEAD] != _digest(batch))


def _digest(key: Any) -> int:
    """The same for equal keys in a process and its fork. Objects of other types all count as equal."""
    if isinstance(key, (int, str, bytes)):
        return hash(key)
    if isinstance(key, (list, tuple, range)):
        return hash(tuple(map(_digest, key)))
    if isinstance(key, dict):
        return _digest(list(key.values()))
    if hasattr(type(key), "tolist"):
        return _digest(key.tolist())
    return hash(operator.index(key)) if hasattr(type(key), "__index__") else 0
