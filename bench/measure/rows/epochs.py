"""Whole epochs of a real DataLoader, shuffled by a seeded generator."""

import multiprocessing
import random
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import data, jobs
from ..sites import DEFAULT_MEMORY_MIB, INSTANT, USUAL, Link, Site, in_child, site
from ..trial import Goal, Outcome, Trial, median, ratio

STEP_MS = 32
# A small share of even the smallest dataset here, so that RAM does not count as cache.
MEMORY_MIB = 8


def _epochs(
    trial: Trial, target: str, place: Site, link: Link, step_ms: float, count: int
) -> list[jobs.Epoch]:
    """A slow baseline gets through all but its last epoch on an instant link, and that one is sampled."""

    def job(report: Callable[[list[jobs.Epoch]], None]) -> None:
        place.counters(link if target == "foreread" else INSTANT)
        loader = jobs.with_generator(place.root)
        ran = [jobs.run_epoch(loader, place, step_ms * (target == "foreread"), 5) for _ in range(count - 1)]
        place.counters(link)
        if target in ("nas", "rclone"):
            loader = jobs.cut_short(loader, trial.go_on(target))
        report([*ran, jobs.run_epoch(loader, place, step_ms, 5)])

    return in_child(job)


def _read_for(paths: list[str], seconds: float, threads: int) -> int:
    deadline = time.monotonic() + seconds

    def read(first: int) -> int:
        return len([jobs.read(path) for path in paths[first::threads] if time.monotonic() < deadline])

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(read, range(threads)))


def _ceiling(root: Path, place: Site, seconds: float) -> float:
    """Files a second for 128 readers, in 4 processes so that no interpreter's lock is the limit."""
    paths = [path.replace(str(root), str(place.root), 1) for path in data.files(root)]
    random.Random(0).shuffle(paths)
    with multiprocessing.get_context("fork").Pool(4) as pool:
        start = time.perf_counter()
        counts = pool.starmap(_read_for, [(paths[first::4], seconds, 32) for first in range(4)])
        return sum(counts) / (time.perf_counter() - start)


def no_compute(trial: Trial, link: Link = USUAL) -> Outcome:
    count = trial.scaled(20_000)
    root = data.classes(count)
    size = data.size(root)

    def measure(target: str) -> dict[str, float]:
        data.read_all(root)  # Neither the NAS's own disk nor the local one is under test.
        with site(target, root, size / 10, link, DEFAULT_MEMORY_MIB) as place:
            before = _cpu_seconds(place)
            (epoch,) = _epochs(trial, target, place, link, 0, 1)
            spent = {who: seconds - before[who] for who, seconds in _cpu_seconds(place).items()}
        found = {"files/s": epoch.samples / epoch.seconds}
        if target in ("local", "foreread"):
            found |= {
                f"CPU µs for a file, in {who}": spent[who] / epoch.samples * 1e6
                for who in spent
                if spent[who]
            }
        if target == "nas":
            with site(target, root, 0, link) as place:
                found["files/s for 128 readers"] = _ceiling(root, place, 2 * trial.patience)
        return found

    samples = trial.each(measure)
    figure = ratio(median(samples, "files/s"), median(samples, "files/s for 128 readers", "nas"))
    return Outcome(
        f"A cold epoch of {count:,} files with 4 workers, no step and a 10% cache, "
        f"{link.round_trip_ms:g} ms from the NAS. {trial.sampled}",
        samples,
        [
            Goal("rate / that of 128 readers", figure, at_least=0.85),
            Goal(
                "foreread's CPU µs for a file",
                median(samples, "CPU µs for a file, in the daemon"),
                at_most=150,
            ),
        ],
    )


def no_compute_far(trial: Trial) -> Outcome:
    """Far enough from the NAS that its latency is the limit even on two cores."""
    return no_compute(trial, Link(round_trip_ms=40))


def _cpu_seconds(place: Site) -> dict[str, float]:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "the job": ended.ru_utime + ended.ru_stime,
        "the NAS": place.nas_cpu_seconds(),
        "the daemon": place.cpu_seconds(),
        "the daemon, outside the kernel": place.user_cpu_seconds(),
    }


def slow_link(trial: Trial) -> Outcome:
    count, share, link = trial.scaled(4000), 0.25, Link(bytes_per_second=60e6)
    root = data.classes(count)
    size = data.size(root)

    def measure(target: str) -> dict[str, float]:
        with site(target, root, size * share, link, MEMORY_MIB) as place:
            ran = _epochs(trial, target, place, link, STEP_MS, 2)
        found = {"files/s": ran[1].samples / ran[1].seconds}
        if target != "local":
            timed = ran if target == "foreread" else ran[1:]
            busy = sum(epoch.nas_bytes for epoch in timed) / sum(epoch.seconds for epoch in timed)
            found["link busy"] = busy / link.bytes_per_second
            found["NAS read / dataset"] = ran[1].nas_bytes / size * count / ran[1].samples
        return found

    samples = trial.each(measure)
    return Outcome(
        f"The second epoch of {count:,} files, for a job that wants 110 MB/s of a 60 MB/s link, with a 25% "
        f"cache. foreread's link is judged over both epochs. {trial.sampled}",
        samples,
        [
            Goal("link busy", median(samples, "link busy"), at_least=0.9),
            Goal("NAS read / dataset", median(samples, "NAS read / dataset"), at_most=1 - share + 0.03),
        ],
    )


def ssd_writes(trial: Trial) -> Outcome:
    count = trial.scaled(4000)
    root = data.classes(count)
    size = data.size(root)

    def measure(target: str) -> dict[str, float]:
        with site(target, root, size / 10) as place:
            later = _epochs(trial, target, place, USUAL, STEP_MS, 2)[1]
        return {"written / dataset": later.cache_written_bytes / size * count / later.samples}

    samples = trial.each(measure, skip=("local", "nas"))
    return Outcome(
        f"What the kernel counts as the daemon's writes to storage in the second epoch of {count:,} files, "
        f"with a 10% cache. rclone is timed for {trial.patience:g} s and scaled. The others have no cache.",
        samples,
        [Goal("written / dataset", median(samples, "written / dataset"), at_most=0.2)],
    )


def idle(trial: Trial) -> Outcome:
    root = data.classes(250)
    settle, seconds = (2, 2) if trial.quick else (15, 10)

    def measure(target: str) -> dict[str, float]:
        with site(target, root, data.size(root) / 10) as place:
            _epochs(trial, target, place, USUAL, 0, 1)
            time.sleep(settle if target == "foreread" else 3)
            cpu, operations = place.cpu_seconds(), place.counters()["operations"]
            time.sleep(seconds)
            return {
                "CPU, ms": (place.cpu_seconds() - cpu) * 1000,
                "NAS operations": place.counters()["operations"] - operations,
            }

    samples = trial.each(measure, skip=("local", "nas"), once=True)
    return Outcome(
        f"{seconds} s of a mount whose job ended {settle} s before (rclone: 3 s). "
        "CPU time is counted in whole ms.",
        samples,
        [
            Goal("CPU, ms", None if (cpu := median(samples, "CPU, ms")) is None else round(cpu), at_most=0),
            Goal("NAS operations", median(samples, "NAS operations"), at_most=0),
        ],
    )
