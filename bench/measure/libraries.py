"""Runs real libraries from the local disk, from the bare NAS, and with `foreread run NAS --` in front."""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from . import data, scouts, verdicts
from .sites import Link, binary, machine, scratch, site
from .trial import Goal, ratio

TARGETS = ("local", "nas", "no-scout", "run")
# sd-scripts prints the first and the last of these by itself.
MARK = re.compile(r"epoch \d+(/\d+)?$|done$|saving checkpoint")
FIGURE = re.compile(r"(digest|records|utilisation) (\S+)$")
MOST_POINTS_LOST = 3
ENVIRONMENT = Path(__file__).parents[2] / "python/environment"


@dataclass(frozen=True)
class Job:
    module: str
    layout: Callable[[int], Path] | str
    """A name is that of a format in `writers.py`."""
    samples: int
    packages: str = ""
    """The arguments of `python/environment`."""
    goal: float | None = 0.9
    """The least share of local speed in the cold epoch."""
    checkout: str | None = None
    """The variable that names its source."""
    round_trip_ms: float = 5
    cache_share: float = 0.1
    flags: tuple[str, ...] = ()
    has_workers: bool = True

    def python(self) -> str:
        if self.module == "sd_scripts":
            return os.environ.get("SD_PYTHON", sys.executable)
        return subprocess.check_output([ENVIRONMENT, *self.packages.split()], text=True).strip()

    def dataset(self) -> Path:
        if isinstance(self.layout, str):
            return data.written_by_library(self.python(), self.layout, self.samples)
        return self.layout(self.samples)


SD_SCRIPTS = Job("sd_scripts", data.concept, 150, "", None, "SD_SCRIPTS", round_trip_ms=95, cache_share=2)
JOBS = {
    "diffusers": Job("diffusers_lora", data.captioned, 2000, "accelerate datasets", has_workers=False),
    "yolo": Job("yolo", data.detection, 2000),
    "mmengine": Job("mmengine_runner", data.classes, 6000, "mmengine-lite"),
    "audio": Job("audio", data.speech, 6000, "soundfile"),
    "trainer": Job("transformers_trainer", "arrow", 50_000, "accelerate datasets transformers"),
    "megatron": Job("megatron_gpt", "megatron", 400_000, "megatron-core"),
    "litdata": Job("litdata_stream", "litdata", 40_000, "litdata"),
    "mosaicml": Job("mosaic_stream", "mds", 40_000, "--apart streaming mosaicml-streaming"),
    "lerobot": Job(
        "lerobot_frames", "lerobot", 20_000, "--apart lerobot torchcodec torchvision<0.26 lerobot", goal=None
    ),
    "yolov5": Job("yolov5_mosaic", data.varied_detection, 8000, "--apart yolov5 yolov5", goal=0.85),
    "dlio": Job("dlio", data.retinanet, 7200, "h5py hydra-core mpi4py mpich pydftracer", None, "DLIO"),
    "sd-scripts": SD_SCRIPTS,
    "sd-scripts-latents": replace(SD_SCRIPTS, flags=("--cache_latents",)),
}


@dataclass
class Run:
    setup_seconds: float
    epochs: list[float]
    seconds: float
    """Of the whole command."""
    nas_bytes: int
    stderr: str
    scouts: scouts.Cost
    figures: dict[str, str] = field(default_factory=dict)
    """What the job printed of itself."""

    def to_json(self) -> dict[str, Any]:
        epochs = [{"seconds": seconds} for seconds in self.epochs]
        measured = {"setup_seconds": self.setup_seconds, "epochs": epochs, "nas_bytes": self.nas_bytes}
        return measured | {"scouts": asdict(self.scouts)} | self.figures


Runs = dict[str, list[Run]]


def run(job: Job, target: str) -> Run:
    python, dataset, link = job.python(), job.dataset(), Link(job.round_trip_ms)
    cache_bytes = data.size(dataset) * job.cache_share
    data.read_all(dataset)
    with site("local" if target == "local" else "nas", dataset, 0, link) as place, scratch() as work:
        command: list[str | Path] = [python, "-um", f"measure.trainers.{job.module}", place.root, work]
        if target in ("run", "no-scout"):
            # RAM is kept small, so that it does not stand in for prediction.
            flags = [f"--cache-dir={work}/cache", f"--cache-size={cache_bytes:.0f}B", "--memory=32MiB"]
            flags += ["--no-scout"] * (target == "no-scout")
            command = [binary(), "run", place.root, *flags, "--", *command]
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(work)}
        marks, figures = [time.perf_counter()], {}
        with (
            open(work / "log", "w+") as log,
            subprocess.Popen(
                [*command, *job.flags], stdout=subprocess.PIPE, stderr=log, text=True, env=offline, cwd=work
            ) as process,
            scouts.watched(process.pid) as cost,
        ):
            for line in process.stdout or ():
                if MARK.match(line):
                    marks.append(time.perf_counter())
                elif figure := FIGURE.match(line):
                    figures[figure[1]] = figure[2]
        seconds, stderr = time.perf_counter() - marks[0], (work / "log").read_text()
        has_failed = process.returncode or len(marks) < 3
        if has_failed or os.environ.get("BENCH_VERBOSE"):
            print(stderr[-4000:], file=sys.stderr)
        if has_failed:
            sys.exit(f"{job.module} failed on {target}")
        setup, *epochs = (end - start for start, end in itertools.pairwise(marks))
        return Run(setup, epochs, seconds, place.counters()["bytes_read"], stderr, cost, figures)


def median(runs: Runs, target: str, value: Callable[[Run], float]) -> float | None:
    return statistics.median(map(value, runs[target])) if target in runs else None


def speed(runs: Runs, target: str) -> float | None:
    """In the cold epoch, as a share of the local disk's."""
    return ratio(*(median(runs, each, lambda run: run.epochs[0]) for each in ("local", target)))


def utilisation(runs: Runs, target: str) -> float | None:
    is_reported = target in runs and "utilisation" in runs[target][0].figures
    return median(runs, target, lambda run: 100 * float(run.figures["utilisation"])) if is_reported else None


def disagreements(job: Job, runs: Runs) -> list[str]:
    found = []
    local = median(runs, "local", lambda run: run.setup_seconds + sum(run.epochs))
    for each in runs.get("run", []):
        records = int(each.figures["records"]) if "records" in each.figures else None
        lost = None if local is None else each.setup_seconds + sum(each.epochs) - local
        measured = verdicts.Measured(
            each.seconds, each.nas_bytes, records=records, lost_seconds=lost, is_serial=not job.has_workers
        )
        found += verdicts.disagreements(each.stderr, measured)
    return found


def goals(job: Job, runs: Runs) -> list[Goal]:
    found = []
    if job.goal:
        found.append(Goal("cold epoch, as a share of local speed", speed(runs, "run"), at_least=job.goal))
    local, under_run = utilisation(runs, "local"), utilisation(runs, "run")
    if local is not None and under_run is not None:
        found.append(Goal("points of utilisation lost", max(0, local - under_run), at_most=MOST_POINTS_LOST))
    digests = {each.figures.get("digest") for repeats in runs.values() for each in repeats}
    if digests != {None}:
        found.append(Goal("distinct digests of the batches", len(digests), at_most=1))
    if "run" in runs:
        found.append(Goal("disagreements of the verdict", len(disagreements(job, runs)), at_most=0))
    return found


def spread(seconds: list[float] | tuple[float, ...]) -> str:
    extremes = f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(seconds) > 1 else ""
    return f"{statistics.median(seconds):5.1f} s{extremes}"


def show(job: Job, runs: Runs) -> None:
    for target, repeats in runs.items():
        parts = [f"{target:9} start-up {spread([each.setup_seconds for each in repeats])}"]
        epochs = zip(*(each.epochs for each in repeats), strict=True)
        parts += [f"epoch {number} {spread(times)}" for number, times in enumerate(epochs, 1)]
        if share := speed(runs, target):
            parts.append(f"cold epoch at {share:.2f} of local speed")
        if percent := utilisation(runs, target):
            parts.append(f"utilisation {percent:.1f}%")
        if nas_bytes := median(runs, target, lambda run: run.nas_bytes):
            parts.append(f"NAS read {nas_bytes / 1e6:,.0f} MB")
        if scout_seconds := median(runs, target, lambda run: run.scouts.cpu_seconds):
            parts.append(f"scouts took {scout_seconds:.1f} s of CPU")
        parts += sorted({f"digest {each.figures['digest']}" for each in repeats if "digest" in each.figures})
        print(*parts, sep="  ")
    for sentence in disagreements(job, runs):
        print(f"{'verdict':9} {sentence}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/libraries", description=__doc__)
    parser.add_argument("job", nargs="*", help=f"of {', '.join(JOBS)} (default: all that need no checkout)")
    parser.add_argument("--targets", default="local,run", help=f"of {','.join(TARGETS)}")
    parser.add_argument("--repeats", type=int, choices=range(1, 101), default=1, metavar="N")
    parser.add_argument("--quick", action="store_true", help="a tenth of the samples, as a smoke test")
    parser.add_argument("--json", type=Path, help="write the results here")
    args = parser.parse_args()
    if unknown := (set(args.job) - set(JOBS)) | (set(args.targets.split(",")) - set(TARGETS)):
        parser.error(f"there is no job or target {unknown.pop()!r}")
    for name in args.job:
        if (variable := JOBS[name].checkout) and variable not in os.environ:
            parser.error(f"set {variable} to a checkout of {name}, as bench/README.md describes")
    return args


def main() -> None:
    args = parse_arguments()
    targets = [target for target in TARGETS if target in args.targets.split(",")]
    scenarios, missed = {}, []
    for name in args.job or [name for name, job in JOBS.items() if not job.checkout]:
        job = replace(JOBS[name], samples=JOBS[name].samples // 10) if args.quick else JOBS[name]
        size = f"{job.samples:,} samples in {data.size(job.dataset()) / 1e6:,.0f} MB"
        terms = f"{size}, NAS {job.round_trip_ms:g} ms away, cache {job.cache_share:.0%} of the dataset"
        print(f"== {name}: {terms}", flush=True)
        # Targets take turns, so that drift falls on all.
        rounds = [{target: run(job, target) for target in targets} for _ in range(args.repeats)]
        runs = {target: [each[target] for each in rounds] for target in targets}
        show(job, runs)
        judged = goals(job, runs)
        missed += [f"{name}: {goal.what} is {goal.figure:.3g}" for goal in judged if goal.met is False]
        scenarios[name] = {
            "title": name,
            "terms": terms,
            "runs": {target: [each.to_json() for each in repeats] for target, repeats in runs.items()},
            "goals": [asdict(goal) | {"met": goal.met} for goal in judged],
        }
        if args.json:
            results = {"version": 1, "machine": machine(), "scenarios": scenarios}
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    if missed and not args.quick:
        sys.exit("\n".join(["goals that were missed:", *missed]))


if __name__ == "__main__":
    main()
