"""Runs real libraries from the local disk, from the bare NAS, and with `foreread run NAS --` in front."""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import data
from .sites import Link, binary, scratch, site

TARGETS = ("local", "nas", "no-scout", "run")
# sd-scripts prints the first and the last of these by itself.
MARK = re.compile(r"epoch \d+(/\d+)?$|done$|saving checkpoint")
GOAL = 0.9


@dataclass(frozen=True)
class Job:
    module: str
    layout: Callable[[int], Path]
    files: int
    round_trip_ms: float = 5
    cache_share: float = 0.1
    flags: tuple[str, ...] = ()


JOBS = {
    "diffusers": Job("diffusers_lora", data.captioned, 2000),
    "yolo": Job("yolo", data.detection, 2000),
    "mmengine": Job("mmengine_runner", data.classes, 6000),
    "audio": Job("audio", data.speech, 6000),
    "sd-scripts": Job("sd_scripts", data.concept, 150, 95, 2),
    "sd-scripts-latents": Job("sd_scripts", data.concept, 150, 95, 2, ("--cache_latents",)),
}


def run(job: Job, target: str) -> list[float]:
    """The seconds of the start-up, and of each epoch."""
    dataset, link = job.layout(job.files), Link(job.round_trip_ms)
    cache_bytes = data.size(dataset) * job.cache_share
    data.read_all(dataset)
    with site("local" if target == "local" else "nas", dataset, 0, link) as place, scratch() as work:
        python = os.environ.get("SD_PYTHON", sys.executable) if job.module == "sd_scripts" else sys.executable
        command: list[str | Path] = [python, "-um", f"measure.trainers.{job.module}", place.root, work]
        if target in ("run", "no-scout"):
            # RAM is kept small, so that it does not stand in for prediction.
            flags = [f"--cache-dir={work}/cache", f"--cache-size={cache_bytes:.0f}B", "--memory=32MiB"]
            flags += ["--no-scout"] * (target == "no-scout")
            command = [binary(), "run", place.root, *flags, "--", *command]
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(work)}
        marks = [time.perf_counter()]
        with (
            open(work / "log", "w+") as log,
            subprocess.Popen(
                [*command, *job.flags], stdout=subprocess.PIPE, stderr=log, text=True, env=offline, cwd=work
            ) as process,
        ):
            marks += [time.perf_counter() for line in process.stdout or () if MARK.match(line)]
        if process.returncode or len(marks) < 3 or os.environ.get("BENCH_VERBOSE"):
            print((work / "log").read_text()[-4000:], file=sys.stderr)
        if process.returncode or len(marks) < 3:
            sys.exit(f"{job.module} failed on {target}")
        return [end - start for start, end in itertools.pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser("bench/libraries", description=__doc__)
    parser.add_argument("job", nargs="*", help=f"of {', '.join(JOBS)} (default: the first four)")
    parser.add_argument("--targets", default="local,run", help=f"of {','.join(TARGETS)}")
    parser.add_argument("--repeats", type=int, choices=range(1, 101), default=1, metavar="N")
    args = parser.parse_args()
    targets = [target for target in TARGETS if target in args.targets.split(",")]
    if unknown := (set(args.job) - set(JOBS)) | (set(args.targets.split(",")) - set(TARGETS)):
        parser.error(f"there is no job or target {unknown.pop()!r}")
    if any(JOBS[name].module == "sd_scripts" for name in args.job) and "SD_SCRIPTS" not in os.environ:
        parser.error("set SD_SCRIPTS to a checkout of sd-scripts, and SD_PYTHON to a Python that can run it")

    short = []
    for name in args.job or list(JOBS)[:4]:
        job = JOBS[name]
        terms = f"NAS {job.round_trip_ms:g} ms away, cache {job.cache_share:.0%} of the dataset"
        print(f"== {name}: {job.files:,} files, {terms}", flush=True)
        # Targets take turns, so that drift falls on all.
        rounds = [{target: run(job, target) for target in targets} for _ in range(args.repeats)]
        cold = {target: statistics.median(each[target][1] for each in rounds) for target in targets}
        for target in targets:
            start_up, *epochs = zip(*(each[target] for each in rounds), strict=True)
            parts = [f"{target:9} start-up {show(start_up)}"]
            parts += [f"epoch {number} {show(times)}" for number, times in enumerate(epochs, 1)]
            if "local" in cold:
                parts.append(f"cold epoch at {cold['local'] / cold[target]:.2f} of local speed")
            print(*parts, sep="  ", flush=True)
        if job.cache_share < 1 and {"local", "run"} <= cold.keys() and cold["local"] / cold["run"] < GOAL:
            short.append(name)
    if short:
        sys.exit(f"under {GOAL} of local speed: {', '.join(short)}")


def show(seconds: tuple[float, ...]) -> str:
    spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(seconds) > 1 else ""
    return f"{statistics.median(seconds):5.1f} s{spread}"


if __name__ == "__main__":
    main()
