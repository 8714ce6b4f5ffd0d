"""Watches what the scouts and shadows below a process cost."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

POLL_SECONDS = 0.1


@dataclass
class Cost:
    """Each process is taken as it was last seen."""

    cpu_seconds: float = 0
    resident_bytes: int = 0
    """The peak of the largest one, with the pages that it shares with the job."""
    page_table_bytes: int = 0


def _scouts_below(pid: int) -> Iterator[int]:
    # Only main threads are followed, so that a poll stays cheap.
    with suppress(OSError):
        if Path(f"/proc/{pid}/comm").read_text() == "foreread-scout\n":
            yield pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            yield from _scouts_below(int(child))


@contextmanager
def watched(pid: int) -> Iterator[Cost]:
    cost, seconds, is_over = Cost(), {}, threading.Event()

    def look_at(scout: int) -> None:
        seconds[scout] = sum(psutil.Process(scout).cpu_times()[:2])
        cost.cpu_seconds = sum(seconds.values())
        lines = (line.split() for line in Path(f"/proc/{scout}/status").read_text().splitlines())
        sizes = {line[0]: int(line[1]) << 10 for line in lines if line[-1] == "kB"}
        cost.resident_bytes = max(cost.resident_bytes, sizes.get("VmHWM:", 0))
        cost.page_table_bytes = max(cost.page_table_bytes, sizes.get("VmPTE:", 0))

    def poll() -> None:
        while not is_over.wait(POLL_SECONDS):
            for scout in _scouts_below(pid):
                with suppress(OSError, psutil.Error):
                    look_at(scout)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield cost
    finally:
        is_over.set()
        thread.join()
