"""A bandwidth limit, and two jobs that each want all of a limit or of the link."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from .. import data, jobs
from ..sites import USUAL, Link, site
from ..trial import Goal, Outcome, Trial, median

RATE = 5e6
LIMIT = [f"--max-bandwidth={RATE / 1e6:g}MB/s"]
# Too small to matter, so that what a job reads is what the NAS sent for it.
CACHE_MIB = 8
READERS = 4


def _bytes_read(paths: Iterator[str], start: float, end: float) -> int:
    total = 0
    for path in paths:
        jobs.read(path)
        if (now := time.monotonic()) > end:
            return total
        total += os.path.getsize(path) * (now > start)
    raise RuntimeError("the job ran out of files, so its rate is far over the limit")


def shares(trial: Trial) -> Outcome:
    root = data.classes(4000)
    settle, seconds = (1, 1) if trial.quick else (6, 6)

    def rates(link: Link, flags: Sequence[str], readers: int) -> tuple[float, float]:
        """Of a scan, which is prefetched, and of `readers` in an unknown order, as shares of `RATE`."""
        with site("foreread", root, CACHE_MIB * data.MIB, link, CACHE_MIB, flags) as place:
            scanned, shuffled = data.files(place.root / "class0000"), data.files(place.root / "class0001")
            random.SystemRandom().shuffle(shuffled)
            start = time.monotonic() + settle
            orders = [iter(scanned), *[iter(shuffled)] * readers]
            with ThreadPoolExecutor(len(orders)) as pool:
                scan, *others = pool.map(lambda order: _bytes_read(order, start, start + seconds), orders)
        return scan / seconds / RATE, sum(others) / seconds / RATE

    def measure(_: str) -> dict[str, float]:
        found = {"alone under a limit": rates(USUAL, LIMIT, 0)[0]}
        for where, link, flags in [("under a limit", USUAL, LIMIT), ("on a full link", Link(5, RATE), [])]:
            found[f"scan {where}"], found[f"unknown order {where}"] = rates(link, flags, READERS)
        return found

    samples = trial.each(measure, skip=("local", "nas", "rclone"), once=True)
    alone = Goal("alone under a limit", median(samples, "alone under a limit"), at_least=0.9, at_most=1.1)
    return Outcome(
        f"The share of {RATE / 1e6:g} MB/s that a prefetched scan gets, alone and beside {READERS} readers "
        f"of another directory in an unknown order, for {seconds} s after the first {settle} s.",
        samples,
        [alone, *(Goal(job, median(samples, job), at_least=0.45) for job in samples if job != alone.what)],
    )
