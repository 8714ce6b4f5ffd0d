"""Answers `exists`, `stat` and `realpath` in a mount without a round trip for each sample.

Paths of one depth and extension are alike as a rule: all files, all directories, or all missing. So a few are
asked about, ever more rarely, and one of those answers for the rest. If they differ, each is asked about.
"""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass

MAX_SHAPES = 1024
CHECK_GROWTH = 4
# It answers for missing paths, since a mount asks its source about one each time.
MISSING = b"/proc/self/missing"


@dataclass
class Shape:
    kind: int
    example: bytes | None
    """`None` once two paths have differed."""
    count: int = 1
    next_check: int = CHECK_GROWTH


def extension(path: bytes) -> bytes:
    suffix = os.path.splitext(path)[1].lower()
    # What follows the last dot of `1.2.840.113` is no type.
    return b"" if suffix[1:].isdigit() else suffix


class Probes:
    def __init__(self) -> None:
        self._shapes: dict[tuple[int, bytes], Shape] = {}

    def example_for(self, path: bytes) -> tuple[bytes, bool]:
        """The path to ask about instead, and whether it is known to be a file."""
        key = path.count(b"/"), extension(path)
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) >= MAX_SHAPES:
                self._shapes.clear()
            kind = _kind(path)
            # It is no link, so `realpath` leaves the paths that it answers for as they are.
            shape = self._shapes[key] = Shape(kind, os.path.realpath(path) if kind else MISSING)
        elif shape.example:
            shape.count += 1
            if shape.count == shape.next_check:
                shape.next_check *= CHECK_GROWTH
                shape.example = shape.example if _kind(path) == shape.kind else None
        return (shape.example, shape.kind == stat.S_IFREG) if shape.example else (path, False)


def _kind(path: bytes) -> int:
    try:
        return stat.S_IFMT(os.stat(path).st_mode)
    except OSError:
        return 0
