"""Small files, and the scans with which a job starts."""

import os
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import data, jobs
from ..sites import INSTANT, USUAL, empty_request_us, in_child, scratch, site
from ..trial import Goal, Outcome, Trial, median, ratio, versus
from .scale import crowd


def _time_reads(trial: Trial, target: str, root: Path, count: int, *flags: str) -> dict[str, float]:
    names = [os.path.relpath(path, root) for path in data.files(root)[:count]]
    with site(target, root, 2 * data.size(root), INSTANT, flags=flags) as place:
        if target == "foreread" and not flags and not place.status()["passthrough"]:
            print("   (this kernel or user has no passthrough)")
        paths = [f"{place.root}/{name}" for name in names]
        for path in paths * 2 if target != "nas" else []:
            jobs.read(path)
        place.counters(USUAL)
        random.Random(0).shuffle(paths)
        go_on = trial.go_on(target)
        waits = [jobs.read(path) for path in paths * 3 if go_on()]
        found = {"µs": sum(waits) / len(waits) * 1e6}
        return found | ({"an empty request, µs": empty_request_us(paths[0])} if target == "foreread" else {})


def warm(trial: Trial) -> Outcome:
    root, count = data.classes(trial.scaled(4000)), trial.scaled(1000)

    def measure(target: str) -> dict[str, float]:
        found = _time_reads(trial, target, root, count)
        if target == "foreread":
            copied = _time_reads(trial, target, root, count, "--no-passthrough")
            found["µs without passthrough"] = copied["µs"]
        return found

    samples = trial.each(measure)
    without = ratio(median(samples, "µs without passthrough"), median(samples, "µs", "local"))
    return Outcome(
        f"Python's open, read and close of {count:,} cached files of 110 KB on average. {trial.sampled}",
        samples,
        [
            Goal("time / the local disk's", versus(samples, "µs", "local"), at_most=3),
            Goal("the same without passthrough", without, at_most=4.5),
        ],
    )


def warm_deep(trial: Trial) -> Outcome:
    count = trial.scaled(1000)
    root = data.nested(count)

    def measure(target: str) -> dict[str, float]:
        found = _time_reads(trial, target, root, count)
        if target == "foreread":
            found["µs with --allow-other"] = _time_reads(trial, target, root, count, "--allow-other")["µs"]
        return found

    samples = trial.each(measure, skip=("nas", "rclone"))
    shared = ratio(median(samples, "µs with --allow-other"), median(samples, "µs", "local"))
    return Outcome(
        f"Python's open, read and close of {count:,} cached files of 110 KB on average, each four "
        "directories below the mount point. With --allow-other, the caller's rights to each must be checked.",
        samples,
        [
            Goal("time / the local disk's", versus(samples, "µs", "local"), at_most=6),
            Goal("the same with --allow-other", shared, at_most=6),
        ],
    )


def walk(trial: Trial) -> Outcome:
    count, root = list(crowd(trial).items())[1]
    data.files(root)  # The NAS's own disk is not under test.

    def measure(target: str) -> dict[str, float]:
        with site(target, root, 1e9) as place:
            go_on, seen, start = trial.go_on(target), 0, time.perf_counter()
            for _, _, names in os.walk(place.root):
                seen += len(names)
                if seen and not go_on():
                    break
            return {"files/s": seen / (time.perf_counter() - start)}

    samples = trial.each(measure)
    return Outcome(
        f"A cold os.walk of {count:,} files, 1,000 to a directory. {trial.sampled}",
        samples,
        [Goal("rate / the bare NAS's", versus(samples, "files/s", "nas"), at_least=3)],
    )


def _time_scan(root: Path, owner: object, step: str, steps: int, patience: float | None) -> float:
    """Seconds to build Ultralytics' dataset. With `patience`, they are scaled from the calls of `step`."""

    def job(report: Callable[[float], None]) -> None:
        real, start = getattr(owner, step), time.perf_counter()
        ends: list[float] = []

        def counted(first: Any, *rest: Any, **named: Any) -> Any:
            result = real(first, *rest, **named)
            # A first call may wait for a whole listing, so the pace is taken from later ones.
            if str(first[0] if isinstance(first, tuple) else first).endswith((".jpg", ".txt")):
                ends.append(time.perf_counter())
                if patience and len(ends) > 20 and ends[-1] - ends[10] > patience:
                    pace = (ends[-1] - ends[10]) / (len(ends) - 11)
                    report(ends[-1] - start + pace * max(0, steps - len(ends)))
                    threading.Event().wait()
            return result

        if patience:
            setattr(owner, step, counted)
        jobs.yolo_dataset(root)
        report(time.perf_counter() - start)

    return in_child(job)


def label_scan(trial: Trial) -> Outcome:
    from ultralytics.data import dataset

    count = trial.scaled(1000)
    root = data.detection(count)
    cache = root / "labels/train.cache"
    scans = [("warm stat, s", os, "stat", 2 * count), ("cold scan, s", dataset, "verify_image_label", count)]

    def measure(target: str) -> dict[str, float]:
        patience = trial.patience if target in ("nas", "rclone") else None
        with scratch() as work:
            # The label cache holds paths, so the one made from the backing files must have the mount's.
            alias = work / "dataset"
            alias.symlink_to(root)
            jobs.yolo_dataset(alias)
            found = {}
            for scan, owner, step, steps in scans:
                with site(target, root, 2 * data.size(root)) as place:
                    alias.unlink()
                    alias.symlink_to(place.root)
                    found[scan] = _time_scan(alias, owner, step, steps, patience)
                cache.unlink(missing_ok=True)
            return found

    samples = trial.each(measure)
    return Outcome(
        f"Ultralytics builds its dataset of {count:,} images, without its label cache and with it, each on a "
        f"fresh mount. {trial.sampled} Their times are scaled to the whole.",
        samples,
        [
            Goal(
                f"{scan}: speed / the bare NAS's", ratio(1, versus(samples, f"{scan}, s", "nas")), at_least=10
            )
            for scan in ("cold scan", "warm stat")
        ],
    )
