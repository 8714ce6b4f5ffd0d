"""What would cap a node with eight accelerators, which reads 25,000 files a second on 64 cores."""

import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from .. import data, jobs
from ..sites import DEFAULT_MEMORY_MIB, USUAL, Link, Site, in_child, site
from ..trial import Goal, Outcome, Trial, median, ratio
from .epochs import STEP_MS

OTHERS = ("local", "nas", "rclone")
HELD = re.compile(r"lock (.+): held (\d+) ns in (\d+) acquisitions")
ROUND_TRIPS_MS = (0, 5, 20)
STATUS_SAMPLES = 8


def _timed_binary() -> Path:
    """It is built apart, so that no other row pays for the timers."""
    if named := os.environ.get("TIMED_FOREREAD"):
        return Path(named).resolve(strict=True)
    project = Path(__file__).parents[3]
    target = project / os.environ.get("CARGO_TARGET_DIR", "target") / "lock-times"
    build = ["cargo", "build", "--release", "--locked", "--features=lock-times", f"--target-dir={target}"]
    subprocess.run(build, cwd=project, check=True)
    return target / "release/foreread"


def lock_times(trial: Trial) -> Outcome:
    count = trial.scaled(4000)
    root, program = data.classes(count), _timed_binary()

    def measure(target: str) -> dict[str, float]:
        data.read_all(root)
        with site(target, root, data.size(root) / 10, program=program) as place:

            def job(report: Callable[[jobs.Epoch], None]) -> None:
                report(jobs.run_epoch(jobs.with_generator(place.root), place, STEP_MS, USUAL.round_trip_ms))

            in_child(job)
            totals = place.status()["totals"]
        locks = sorted(HELD.findall("".join(place.log)))
        if not locks:
            raise RuntimeError(f"{program} logged no lock times: build it with --features lock-times")
        held = {f"µs under {name}": int(nanoseconds) / 1000 / count for name, nanoseconds, _ in locks}
        return held | {
            "µs under all": sum(held.values()),
            "µs under all but shared ones": sum(us for name, us in held.items() if "shared" not in name),
            "acquisitions": sum(int(times) for _, _, times in locks) / count,
            "share prefetched": (totals["hits"] + totals["late"]) / totals["opens"],
        }

    samples = trial.each(measure, skip=OTHERS)
    return Outcome(
        f"The time for which mount-wide locks are held, from mount to unmount, for each of {count:,} files "
        "of a cold shuffled epoch with a 10% cache. It includes any time that a holder waits for a core, so "
        "the job is paced at 1,000 files a second.",
        samples,
        [Goal("µs under all locks, for each file", median(samples, "µs under all"), at_most=4)],
    )


def _settled(place: Site, count: int) -> tuple[float, float]:
    """Files a second in the second half of an epoch, and the median of the fetches in flight meanwhile."""

    def job(report: Callable[[tuple[float, float]], None]) -> None:
        files, in_flight = 0, []
        marks = [count // 2 + count // 2 * at // STATUS_SAMPLES for at in range(STATUS_SAMPLES)]
        for batch in jobs.with_generator(place.root):
            files += len(batch)
            if files <= count // 2:
                start, before = time.perf_counter(), files
            elif marks and files > marks[0]:
                del marks[0]
                in_flight.append(place.status()["plan"]["fetches_in_flight"])
        report(((files - before) / (time.perf_counter() - start), statistics.median(in_flight)))

    return in_child(job)


def in_flight(trial: Trial) -> Outcome:
    count = trial.scaled(24_000)
    root = data.thumbnails(count)

    def measure(target: str) -> dict[str, float]:
        found = {}
        data.read_all(root)
        for ms in ROUND_TRIPS_MS:
            with site(target, root, data.size(root) / 10, Link(ms), DEFAULT_MEMORY_MIB) as place:
                found[f"files/s at {ms} ms"], found[f"in flight at {ms} ms"] = _settled(place, count)
        return found

    samples = trial.each(measure, skip=OTHERS)
    rates = {ms: median(samples, f"files/s at {ms} ms") for ms in ROUND_TRIPS_MS}
    return Outcome(
        f"The second half of a cold shuffled epoch of {count:,} files of 2.5 KB, with 4 workers, no step and "
        "no tuning. At 0 ms only the cores limit it. A fetch takes three round trips, so the same rate "
        "needs 15 in flight for each 1,000 files a second at 5 ms, and 60 at 20 ms.",
        samples,
        [
            Goal(f"rate at {ms} ms / at 0 ms", ratio(rates[ms], rates[0]), at_least=0.85)
            for ms in ROUND_TRIPS_MS[1:]
        ],
    )
