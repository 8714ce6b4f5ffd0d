"""Lets a few calls run to their end with the real files, to see how the dataset reads.

The first may also open what the dataset keeps for good, so its indexes and handles are made of real bytes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .dry_run import Call, DryRun, Reach
from .file_types import LARGE_BYTES, SMALL_BYTES, size_of
from .paths import Place
from .probes import extension

if TYPE_CHECKING:
    from .loaders import Loader


@dataclass
class Findings:
    is_foreseeable: bool = True
    collator_reads: bool = False
    usual_ends: set[Hashable] = field(default_factory=set)
    """Where a call may raise though it has all its bytes, as when it needs what a scout may not do."""


class Trial:
    def __init__(self, dry_run: DryRun, loader: Loader) -> None:
        self.findings = Findings()
        self._dry_run = dry_run
        self._loader = loader

    def run(self, key: Any) -> Call:
        samples = []
        call = self._dry_run.run(lambda: samples.append(self._loader.fetch(key)), Reach.TRIAL)
        if samples:
            collation = self._dry_run.run(functools.partial(self._loader.collate, samples[0]), Reach.TRIAL)
            call.opened += collation.opened
            call.touches += collation.touches
            if collation.opened or collation.touches:
                self.findings.collator_reads = True
            self.findings.usual_ends.add(collation.end)
        self.findings.usual_ends.add(call.end)
        return call

    def conclude(self, first: Call, second: Call, again: Call) -> Findings:
        """`first` and `second` are calls for two keys, and `again` is another for the second."""
        dry_run, types = self._dry_run, self._dry_run.types
        # Where a call draws its own offset, no part of a file can be named.
        draws_offsets = any(not any(_overlap(new, old) for old in second.touches) for new in again.touches)
        for places in _by_type(first.opened + second.opened):
            size = sum(map(size_of, places))
            is_mostly_read = 2 * self._bytes_read([first, second], places) >= size
            most = LARGE_BYTES if draws_offsets else SMALL_BYTES
            types.of(places[0]).is_whole = is_mostly_read or size <= most * len(places)
        whole = [
            [place for place in call.opened if types.of(place).is_whole] for call in (first, second, again)
        ]
        if set(whole[0]) != set(whole[1]):
            dry_run.shared = set(whole[0]) & set(whole[1])
        _, opened, reopened = ([place for place in places if place not in dry_run.shared] for places in whole)
        # A file that is not opened again was kept by the dataset, which must not keep a stand-in.
        for place in sorted(reopened, key=size_of):
            types.keep_stand_in(place)
        limit_to_steady_files(dry_run, opened, reopened)
        self.findings.is_foreseeable = bool(opened) or not draws_offsets
        return self.findings

    def _bytes_read(self, calls: list[Call], places: list[Place]) -> int:
        touches = (touch for call in calls for touch in call.touches)
        return sum(
            touch.end - touch.start for touch in touches if self._dry_run.place_of(touch.file) in places
        )


def limit_to_steady_files(dry_run: DryRun, opened: list[Place], reopened: list[Place]) -> None:
    """Takes two calls for one key. From the first file in which they differ, the dataset draws at random."""
    for position, (place, other) in enumerate(zip(opened, reopened)):
        if place != other and other not in opened[position:]:
            dry_run.draws_files = True
            dry_run.most_files = min(dry_run.most_files, position)
            return


def _by_type(places: Iterable[Place]) -> list[list[Place]]:
    groups = defaultdict(list)
    for place in dict.fromkeys(places):
        groups[extension(place[1])].append(place)
    return list(groups.values())


def _overlap(one: Any, other: Any) -> bool:
    return bool(one.file == other.file and one.start < other.end and other.start < one.end)
