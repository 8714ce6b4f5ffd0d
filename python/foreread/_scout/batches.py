"""A worker's view of the batches that its job's scout has drawn ahead, which the worker's shadow needs."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
from typing import Any

from .progress import BATCH_SLOTS, Progress, Slot, digest

# What `/proc` calls the memory that a job shares with its scout.
NAME = "/memfd:foreread-scout"


class Batches:
    def __init__(self, path: str) -> None:
        self._path = path

    @classmethod
    def find(cls, job: int, base_seed: int) -> Batches | None:
        """`None` unless that loader's scout has found files that only a shadow can name."""
        directory = f"/proc/{job}/fd"
        for number in os.listdir(directory):
            with contextlib.suppress(OSError):
                batches = cls(f"{directory}/{number}")
                if os.readlink(batches._path).startswith(NAME) and batches._is_offered_to(base_seed):
                    return batches
        return None

    def steady_files(self) -> int:
        """The scout itself names so many of each sample's first files."""
        return self._number("steady_files")

    def number_of(self, batch: Any) -> int | None:
        """For a batch that a worker has in hand."""
        drawn, wanted = self._number("drawn"), digest(batch)
        for number in reversed(range(max(0, drawn - BATCH_SLOTS // 2), drawn)):
            if (found := self.get(number)) and digest(found[0]) == wanted:
                return number
        return None

    def get(self, number: int) -> tuple[Any] | None:
        """`None` if the scout has not come that far."""
        size = ctypes.sizeof(Slot)
        slot = Slot.from_buffer_copy(self._read(Progress.slots.offset + number % BATCH_SLOTS * size, size))
        return (pickle.loads(bytes(slot.pickled)),) if slot.count == number + 1 else None

    def _is_offered_to(self, base_seed: int) -> bool:
        return self._number("wants_shadows") == 1 and self._number("base_seed") == base_seed

    def _number(self, field: str) -> int:
        return int.from_bytes(self._read(getattr(Progress, field).offset, 8), "little")

    def _read(self, offset: int, size: int) -> bytes:
        with open(self._path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)
