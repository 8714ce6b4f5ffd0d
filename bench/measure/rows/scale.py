"""Millions of files."""

import os
import subprocess
import time
from pathlib import Path

import torch

from .. import data
from ..sites import Site, binary, cache_command, mounted, scratch, site
from ..trial import Goal, Outcome, Samples, Trial, median, ratio

# How much dearer a file may get, as the count grows tenfold, for the growth to count as linear.
LINEAR = 1.5
OPENS = 2000


def crowd(trial: Trial) -> dict[int, Path]:
    return data.crowd((8000, 31_000, 80_000) if trial.quick else (128_000, 500_000, 1_281_167))


def _growth(samples: Samples, quantity: str, small: int, large: int) -> Goal:
    figure = ratio(median(samples, f"{quantity} at {large:,}"), median(samples, f"{quantity} at {small:,}"))
    return Goal(f"{quantity}, at {large:,} / at {small:,}", figure, at_most=LINEAR)


def memory(trial: Trial) -> Outcome:
    roots = crowd(trial)
    small, _, large = roots

    def cost(target: str, count: int) -> dict[str, float]:
        data.files(roots[count])
        with site(target, roots[count], 1e9, link=None) as place:
            time.sleep(0.5)
            resident, cpu = place.resident_bytes(), place.cpu_seconds()
            paths = data.files(place.root)
            for index in torch.randperm(count, generator=torch.Generator().manual_seed(0))[:OPENS].tolist():
                Path(paths[index]).read_bytes()
                time.sleep(0.001)
            time.sleep(1)
            if target == "foreread":
                print(*(f"   ({stream['sentence']})" for stream in place.status()["streams"]), sep="\n")
            return {
                f"bytes a file at {count:,}": (place.resident_bytes() - resident) / count,
                f"CPU µs a file at {count:,}": (place.cpu_seconds() - cpu) / count * 1e6,
            }

    def measure(target: str) -> dict[str, float]:
        return cost(target, small) | (cost(target, large) if target == "foreread" else {})

    samples = trial.each(measure, skip=("local", "nas"), once=True)
    return Outcome(
        f"The growth of the daemon as a job lists every file and reads the first {OPENS:,} of a shuffle. The "
        "source is local, as latency has no part in this. rclone runs at the smaller size only.",
        samples,
        [
            Goal(f"bytes a file at {large:,}", median(samples, f"bytes a file at {large:,}"), at_most=200),
            _growth(samples, "bytes a file", small, large),
            _growth(samples, "CPU µs a file", small, large),
        ],
    )


def simulator(trial: Trial) -> Outcome:
    counts = [trial.scaled(count) for count in (128_000, 1_281_167, 12_811_670)]

    def measure(_: str) -> dict[str, float]:
        found = {}
        for count in counts:
            command = [binary(), "sim", f"--files={count}", "--epochs=1", "--policy=foreread", "--json"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                # The kernel's own peak would include the pages of this process, from before the exec.
                peak, before = 0, os.times()
                while process.poll() is None:
                    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                    peak = max([peak, *(int(line.split()[1]) * 1024 for line in lines if "VmHWM" in line)])
                    time.sleep(0.01)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            found[f"bytes a file at {count:,}"] = peak / count
            found[f"CPU µs a file at {count:,}"] = (sum(os.times()[2:4]) - sum(before[2:4])) / count * 1e6
        return found

    samples = trial.each(measure, skip=("local", "nas", "rclone"), once=True)
    return Outcome(
        "One simulated epoch with a 10% cache. Peak memory includes the simulator's own model of the job.",
        samples,
        [_growth(samples, quantity, counts[1], counts[2]) for quantity in ("bytes a file", "CPU µs a file")],
    )


def remount(trial: Trial) -> Outcome:
    count, root = list(crowd(trial).items())[1]
    name = os.path.relpath(data.files(root)[count // 2], root)
    if "foreread" not in trial.targets:
        return Outcome("Only foreread is measured.", {}, [])
    with scratch() as work:
        command, place = cache_command("foreread", root, work, count * 10_000, 32), Site(work / "mount")
        with mounted(command, place.root):
            subprocess.run([binary(), "warm", place.root], check=True, stdout=subprocess.DEVNULL)

        def measure(_: str) -> dict[str, float]:
            start = time.perf_counter()
            with mounted(command, place.root):
                content = (place.root / name).read_bytes()
                seconds = time.perf_counter() - start
                if content != (root / name).read_bytes():
                    raise ValueError(f"wrong bytes read from {name}")
                status = place.status()
            return {
                "s to the first read": seconds,
                "files cached by then": status["cached_files"],
                "bytes fetched for it": status["totals"]["source_bytes_read"],
            }

        samples = trial.each(measure, skip=("local", "nas", "rclone"))
    return Outcome(
        f"From starting foreread on a cache of {count:,} files until one of them is read. The source is "
        "local, so that it fills quickly. Filling rclone's would take too long, and the others have none.",
        samples,
        [Goal("s to the first read", median(samples, "s to the first read"), at_most=2)],
    )
