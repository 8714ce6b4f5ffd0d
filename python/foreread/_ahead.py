"""Lets a loop with no DataLoader name what it is about to read."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import SupportsIndex, TypeVar, Union

from ._dataset import Path
from ._scout.channel import Channel, Ending, Read, in_background, new_id
from ._scout.paths import Locator, find_mounts
from ._sidecar import HintWarning

T = TypeVar("T")
# A whole file, or a file with an offset and a length in bytes.
Part = Union[Path, tuple[Path, SupportsIndex, SupportsIndex]]

# The mount keeps no more of an order.
MAX_UNSENT_READS = 1 << 16


def ahead(items: Iterable[T], reads: Callable[[T], Iterable[Part]], lead: int = 64) -> Iterator[T]:
    """Yields `items`, and tells foreread what the loop will read for each, `lead` items beforehand.

    `reads(item)` gives paths, or tuples of a path, an offset and a length in bytes. Items are drawn
    that far ahead with or without a mount, so give random ones a generator of their own.
    """
    if lead < 1:
        raise ValueError(f"lead must be at least 1, not {lead}")
    return _ahead(iter(items), reads, lead)


def _ahead(items: Iterator[T], reads: Callable[[T], Iterable[Part]], lead: int) -> Iterator[T]:
    order, ending = _Order(), Ending.ABANDONED
    # Each item, and the number of its first read.
    drawn: deque[tuple[T, int]] = deque()
    try:
        while True:
            for item in itertools.islice(items, lead + 1 - len(drawn)):
                drawn.append((item, order.count))
                order.extend(reads(item))
            if not drawn:
                break
            item, first_read = drawn.popleft()
            order.report(done=first_read)
            yield item
        order.report(done=order.count)
        ending = Ending.COMPLETE
    finally:
        order.close(ending)


class _Order:
    """Each read counts as a sample. A thread sends them, so that the loop never waits for the mount."""

    def __init__(self) -> None:
        self.count = 0
        self._channel = Channel(new_id())
        self._locator = Locator(_mounts_if_any())
        self._mounts: set[bytes] = set()
        self._unsent: deque[Read] = deque(maxlen=MAX_UNSENT_READS)
        self._sender: threading.Thread | None = None
        self._has_warned = False
        self._owner = os.getpid()

    def extend(self, parts: Iterable[Part]) -> None:
        before = self.count
        for part in parts:
            path, offset, length = _bounds(part)
            place = self._locator.locate(path if path.startswith(b"/") else os.path.join(os.getcwdb(), path))
            if place and length != 0:
                self._mounts |= {place[0]}
                self._unsent.append(Read(self.count, place, offset, length or 0))
            elif not (place or self._mounts or self._has_warned):
                self._has_warned = True
                message = (
                    f"foreread gets no hints, so reads may be slower: {os.fsdecode(path)} is in no mount"
                )
                warnings.warn(message, HintWarning, stacklevel=3)
            self.count += 1
        self._channel.spread = max(self._channel.spread, self.count - before)

    def report(self, done: int) -> None:
        self._channel.done = done
        if self._mounts and not (self._sender and self._sender.is_alive()):
            self._sender = threading.Thread(target=self._send, daemon=True)
            self._sender.start()

    def close(self, ending: Ending) -> None:
        if self._sender and os.getpid() == self._owner:
            self._unsent.clear()
            in_background(lambda: self._finish(ending))

    def _finish(self, ending: Ending) -> None:
        if self._sender:
            self._sender.join()
        self._channel.notify(tuple(self._mounts), ending)

    def _send(self) -> None:
        reads = []
        with contextlib.suppress(IndexError):
            for _ in range(len(self._unsent)):
                reads.append(self._unsent.popleft())
        with contextlib.suppress(OSError):
            self._channel.send(reads)
        self._channel.notify(self._mounts - {read.place[0] for read in reads}, Ending.NONE)


def _bounds(part: Part) -> tuple[bytes, int, int | None]:
    if isinstance(part, (str, bytes, os.PathLike)):
        return os.fsencode(part), 0, None
    path, offset, length = part
    start, count = operator.index(offset), operator.index(length)
    if not (0 <= start < 1 << 63 and count >= 0):
        raise ValueError(f"{count} bytes at offset {start} are no part of a file; give both from 0 up")
    return os.fsencode(path), start, count


def _mounts_if_any() -> list[bytes]:
    try:
        return find_mounts()
    except OSError:
        return []
