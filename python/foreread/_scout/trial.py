"""Finds out how many of a call's opens are worth waiting for, by letting a few calls run to their end.

Most datasets open one file, or a mask or caption beside it, which foreread finds by its name. For the others,
such as one whose index is a whole batch, a call is led on with copies of the trial's files.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from .dry_run import DryRun
from .native import memory_file
from .paths import Place
from .probes import extension

# Of a file this large a sample may be only a small part, and then it must not be fetched whole.
LARGE_BYTES = 64 << 20
MAX_STAND_IN_BYTES = 256 << 20

Work = Callable[[], object]


@dataclass(frozen=True)
class Habit:
    """Which of a call's opens to report, by position."""

    positions: tuple[int, ...] = (0,)
    is_plain: bool = False
    """Stopping each call at its first open gives the same answer with no trial."""

    def pick(self, opened: list[Place]) -> list[Place]:
        return [opened[position] for position in self.positions if position < len(opened)]


def is_large(place: Place) -> bool:
    return _size(place) > LARGE_BYTES


def learn(dry_run: DryRun, first: Work, second: Work, is_varied: bool) -> Habit:
    """`is_varied` says that calls differ in their first open."""
    before = _bytes_read()
    opened = dry_run.trial(first)
    if is_varied and opened and is_large(opened[0]) and 4 * (_bytes_read() - before) < _size(opened[0]):
        return Habit(())
    if is_varied and _depth(opened) <= 1:
        return Habit(is_plain=not (opened and is_large(opened[0])))
    # The first call may have opened an index for good, and every call may open one again.
    others = dry_run.trial(second)
    dry_run.shared = set(opened) & set(others)
    others = [place for place in others if place not in dry_run.shared]
    if any(map(is_large, others[:1])):
        return Habit(())
    if _depth(others) <= 1:
        return Habit((0,) if others else ())
    # Files that are drawn at random differ in a second run. One that opens nothing has kept them in memory.
    again = dry_run.trial(second) or others
    steady = [place if again[i : i + 1] == [place] else None for i, place in enumerate(others)]
    depth = _depth([place or others[0] for place in steady])
    if sum(map(_size, others[: depth - 1])) > MAX_STAND_IN_BYTES:
        return Habit()
    dry_run.stand_ins = [(extension(place[1]), _copy(place)) for place in others[: depth - 1]]
    return Habit(tuple(position for position in range(depth) if steady[position]))


def _depth(opened: list[Place]) -> int:
    """How many opens it takes to have seen all but the companions of the first."""
    strangers = [i for i, place in enumerate(opened) if not _goes_with(opened[0][1], place[1])]
    return max(strangers, default=0) + 1 if opened else 0


def _goes_with(sample: bytes, other: bytes) -> bool:
    """`a.jpg` and `a_mask.png`, `b7_left.png` and `b7_depth.png`, or `c/scan.nii` and `c/mask.nii`."""
    (directory, name), (other_directory, other_name) = os.path.split(sample), os.path.split(other)
    stem, other_stem = (os.path.splitext(each)[0] for each in (name, other_name))
    if re.match(re.escape(stem) + rb"(?![^\W_])", other_name):
        return True
    numbered, other_numbered = (re.findall(rb"[^\W_]*\d[^\W_]*", each) for each in (stem, other_stem))
    shares_a_word = stem.split(b"_")[0] == other_stem.split(b"_")[0]
    return numbered == other_numbered and (shares_a_word if numbered else directory == other_directory)


def _size(place: Place) -> int:
    try:
        return os.stat(os.path.join(*place)).st_size
    except OSError:
        return 0


def _bytes_read() -> int:
    try:
        with open("/proc/self/io", "rb") as counters:
            return int(counters.readline().split()[1])
    except OSError:
        return 0


def _copy(place: Place) -> bytes:
    """Keeps the file's bytes in memory, and returns a path to them."""
    descriptor = memory_file()
    try:
        with open(os.path.join(*place), "rb") as file, open(descriptor, "wb", closefd=False) as copy:
            copy.write(file.read())
    except OSError:
        pass  # The call found it missing too.
    return b"/proc/self/fd/%d" % descriptor
