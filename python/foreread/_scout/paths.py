"""Finds where a path leads in a foreread mount, without asking the mount: that could cost a round trip."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

# A mount point, and a path below it.
Place = tuple[bytes, bytes]

MAX_LINK_HOPS = 40
MAX_DIRECTORIES = 1 << 16


class Mount(NamedTuple):
    root: bytes
    point: bytes
    kind: bytes
    options: list[bytes]


def mount_table() -> list[Mount]:
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.rstrip(b"\n").split(b" ") for line in table]
    # The table is in no order. A mount hides its parent if both are at one point.
    hidden = {(row[1], row[4]) for row in rows if row[0] != row[1]}
    return [
        Mount(_unescape(row[3]), _unescape(row[4]), row[row.index(b"-") + 1], row[-1].split(b","))
        for row in rows
        if (row[0], row[4]) not in hidden
    ]


def find_mounts() -> list[bytes]:
    """The mount points of the foreread mounts that this process sees, the deepest first."""
    points = {mount.point for mount in mount_table() if mount.kind == b"fuse.foreread"}
    return sorted(points, key=len, reverse=True)


def scouted_mounts() -> list[bytes]:
    """Those that hold the paths which `foreread run` has named. These are absolute, and have no links."""
    paths = os.environb.get(b"FOREREAD_SCOUT", b"").split(b"\n")
    mounts = find_mounts()
    holders = (next((m for m in mounts if (p + b"/").startswith(m + b"/")), None) for p in paths)
    return sorted(set(filter(None, holders)), key=len, reverse=True)


def _unescape(field: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)


class Locator:
    """Follows links up to a mount. Those inside it are foreread's to follow."""

    def __init__(self, mounts: list[bytes]) -> None:
        self._prefixes = [(mount, mount.rstrip(b"/") + b"/") for mount in mounts]
        self._directories: dict[bytes, bytes] = {}

    def locate(self, path: bytes) -> Place | None:
        """`path` is absolute."""
        return self._place(self._resolve(path, MAX_LINK_HOPS))

    def _place(self, path: bytes) -> Place | None:
        for mount, prefix in self._prefixes:
            if path.startswith(prefix):
                return mount, path[len(prefix) :].lstrip(b"/")
        return None

    def _resolve(self, path: bytes, hops: int) -> bytes:
        if not path or (b"/.." not in path and self._place(path)):
            return path
        given, _, name = path.rpartition(b"/")
        directory = self._directories.get(given)
        if directory is None:
            if len(self._directories) >= MAX_DIRECTORIES:
                self._directories.clear()
            directory = self._directories[given] = self._resolve(given, hops)
        if name in (b"", b"."):
            return directory
        if name == b"..":
            return directory.rpartition(b"/")[0]
        path = directory + b"/" + name
        if hops == 0 or self._place(path + b"/"):
            return path
        try:
            target = os.readlink(path)
        except OSError:
            return path
        return self._resolve(os.path.join(directory + b"/", target), hops - 1)
