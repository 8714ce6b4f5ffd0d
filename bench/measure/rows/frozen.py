"""A frozen view of a million files."""

import os
import subprocess
import time
from pathlib import Path

from ..sites import binary, cache_command, mounted, scratch, site
from ..trial import Goal, Outcome, Trial, median
from .scale import crowd

CACHE_BYTES = 1e9


def _freeze(root: Path, file: Path) -> Path:
    subprocess.run([binary(), "freeze", root, "--output", file], check=True, stdout=subprocess.DEVNULL)
    return file


def _list_and_stat(root: Path) -> int:
    """Returns the number of files."""
    count = 0
    for folder, _, names in os.walk(root):
        for name in names:
            os.stat(f"{folder}/{name}")
        count += len(names)
    return count


def view(trial: Trial) -> Outcome:
    if "foreread" not in trial.targets:
        return Outcome("Only foreread is measured.", {}, [])
    roots = crowd(trial)
    _, walked, loaded = roots
    calls, load = f"NAS calls to list and stat {walked:,}", f"s to mount {loaded:,} and stat one"
    folder, _, names = next(found for found in os.walk(roots[loaded]) if found[2])
    sample = os.path.relpath(f"{folder}/{names[0]}", roots[loaded])

    with scratch() as work:
        files = {count: _freeze(roots[count], work / f"{count}.frozen") for count in (walked, loaded)}

        def measure(target: str) -> dict[str, float]:
            with site(target, roots[walked], CACHE_BYTES, flags=[f"--frozen={files[walked]}"]) as place:
                start = time.perf_counter()
                if (found := _list_and_stat(place.root)) != walked:
                    raise ValueError(f"the mount lists {found} files, and not {walked}")
                walk_seconds, operations = time.perf_counter() - start, place.counters()["operations"]
            command = cache_command(target, roots[loaded], work, CACHE_BYTES, 32)
            start = time.perf_counter()
            with mounted([*command, f"--frozen={files[loaded]}"], work / "mount"):
                os.stat(work / "mount" / sample)
                load_seconds = time.perf_counter() - start
            return {
                calls: operations,
                "s to list and stat them": walk_seconds,
                load: load_seconds,
                "bytes of view a file": files[loaded].stat().st_size / loaded,
            }

        samples = trial.each(measure, skip=("local", "nas", "rclone"))
    return Outcome(
        "The calls are all that the NAS served since it was mounted, those of foreread's start included. The "
        "load is from starting foreread until a stat answers, with the view's file in the page cache.",
        samples,
        [Goal(calls, median(samples, calls), at_most=49), Goal(load, median(samples, load), at_most=2)],
    )
