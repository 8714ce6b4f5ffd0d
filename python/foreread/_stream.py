"""Sends a sampler's files through the mount, as the scout does: a bounded way ahead of the loader."""

from __future__ import annotations

import os
import threading
from collections import deque

from ._scout.channel import Channel, Ending, Read, in_background, new_id
from ._scout.paths import Locator, find_mounts

LEAD_FILES = 8192
MESSAGE_FILES = 256
# A sampler cannot see its loader, so this allows for 16 workers with batches of 256.
SPREAD_FILES = 4096


class Stream:
    """One epoch. Its thread ends whenever it is far enough ahead, and it keeps nothing open."""

    def __init__(self, files: list[bytes], mounts: list[bytes]) -> None:
        self.has_failed = False
        self._files, self._mounts, self._locator = files, mounts, Locator(mounts)
        self._channel = Channel(new_id())
        self._channel.spread = SPREAD_FILES
        self._unsent: deque[int] = deque()
        self._sent = self._drawn = 0
        self._sender: threading.Thread | None = None
        self._owner = os.getpid()

    @classmethod
    def open(cls, files: list[bytes]) -> Stream | None:
        """`None` unless the files are in a foreread mount."""
        try:
            place = Locator(find_mounts()).locate(files[0])
        except OSError:
            return None
        return cls(files, [place[0]]) if place else None

    def extend(self, indices: list[int], patience: float) -> None:
        self._channel.length = self._channel.length or len(indices)
        self._unsent.extend(index for index in indices if -len(self._files) <= index < len(self._files))
        self.drew(0)
        if self._sender:
            self._sender.join(patience)

    def drew(self, count: int) -> None:
        self._drawn += count
        if self._unsent and self._sent < self._drawn + LEAD_FILES // 2:
            if not (self._sender and self._sender.is_alive()):
                self._sender = threading.Thread(target=self._send, daemon=True)
                self._sender.start()

    def close(self, ending: Ending) -> None:
        if os.getpid() == self._owner:
            if ending != Ending.COMPLETE:
                self._unsent = deque()
            in_background(lambda: self._finish(ending))

    def _finish(self, ending: Ending) -> None:
        """What draws on the sampler may have taken the whole epoch at once."""
        if self._sender:
            self._sender.join()
        self._send()
        self._channel.notify(self._mounts, ending)

    def _send(self) -> None:
        unsent = self._unsent
        while unsent and unsent is self._unsent and self._sent < self._drawn + LEAD_FILES:
            files = [self._files[unsent.popleft()] for _ in range(min(len(unsent), MESSAGE_FILES))]
            places = enumerate(map(self._locator.locate, files), self._sent)
            self._sent += len(files)
            try:
                self._channel.send([Read(sample, place) for sample, place in places if place])
            except OSError:
                self.has_failed = True
