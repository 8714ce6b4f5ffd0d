"""How much memory a scout may take, by the machine's free memory and by each cgroup that the job is in."""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Iterator
from typing import NamedTuple

from .paths import mount_table

# A scout is not forked, or ends itself, unless this much would be left.
RESERVE_BYTES = 64 << 20
# Beyond its copy of the job, it gets this much at the least and at the most.
MIN_OWN_BYTES, MAX_OWN_BYTES = 64 << 20, 2 << 30
CHECK_SECONDS = 0.25
# Each launcher's name for the number of ranks on this machine.
LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


class Controller(NamedTuple):
    """The names of a cgroup's files, and of the lines of `memory.stat` that count what can be reclaimed."""

    limits: tuple[bytes, ...]
    usage: bytes
    reclaimable: tuple[bytes, ...]


V1 = Controller(
    (b"memory.limit_in_bytes",), b"memory.usage_in_bytes", (b"total_inactive_file", b"total_active_file")
)
V2 = Controller((b"memory.max", b"memory.high"), b"memory.current", (b"inactive_file", b"active_file"))


class Memory:
    def __init__(self) -> None:
        self._checked_at = time.monotonic()
        self._limits = [
            (directory, controller, limit)
            for directory, controller in _cgroups()
            if (limit := _limit(directory, controller)) is not None
        ]

    def spare_bytes(self) -> int:
        """What the machine's ranks could take together. It is negative once the reserve is in use."""
        free = [_fields(b"/proc/meminfo").get(b"MemAvailable:", 0) << 10]
        for directory, controller, limit in self._limits:
            statistics = _fields(directory + b"/memory.stat")
            reclaimable = sum(statistics.get(name, 0) for name in controller.reclaimable)
            free.append(limit - (_number(directory + b"/" + controller.usage) or 0) + reclaimable)
        return min(free) - RESERVE_BYTES

    def is_running_out(self) -> bool:
        """It looks only now and then."""
        if time.monotonic() < self._checked_at + CHECK_SECONDS:
            return False
        self._checked_at = time.monotonic()
        return self.spare_bytes() < 0

    def share_bytes(self) -> int:
        """Every rank forks a scout at about the same moment."""
        counts = (os.environ.get(name, "") for name in LOCAL_RANKS)
        ranks = max((int(count) for count in counts if count.isdecimal()), default=1)
        return self.spare_bytes() // max(ranks, 1)


def limit_growth(room_bytes: int) -> None:
    """From now on an allocation beyond the room fails."""
    limit = (_fields(b"/proc/self/status").get(b"VmData:", 0) << 10) + min(room_bytes, MAX_OWN_BYTES)
    # It fails if the job's own limit is lower.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _cgroups() -> Iterator[tuple[bytes, Controller]]:
    """The directory of this process's memory cgroup, and of each above it that can be seen."""
    memberships = [line.split(b":", 2) for line in _read(b"/proc/self/cgroup").splitlines()]
    for mount in mount_table():
        is_v1 = mount.kind == b"cgroup" and b"memory" in mount.options
        if not is_v1 and mount.kind != b"cgroup2":
            continue
        for _, controllers, path in memberships:
            if b"memory" in controllers.split(b",") if is_v1 else not controllers:
                below = path.removeprefix(mount.root.rstrip(b"/")).rstrip(b"/").split(b"/")
                for depth in range(len(below)):
                    yield mount.point + b"/".join(below[: depth + 1]), V1 if is_v1 else V2


def _limit(directory: bytes, controller: Controller) -> int | None:
    limits = (_number(directory + b"/" + name) for name in controller.limits)
    # Version 1 spells "none" as a vast number.
    return min((limit for limit in limits if limit is not None and limit < 1 << 60), default=None)


def _read(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, PermissionError):
        return b""


def _number(path: bytes) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _fields(path: bytes) -> dict[bytes, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
