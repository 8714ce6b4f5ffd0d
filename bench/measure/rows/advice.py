"""Each kind of advice that a verdict gives: a job earns it, and then runs again as it was told to."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .. import data
from ..sites import run_command, scratch, site
from ..trial import Goal, Outcome, Trial, median

MEMORY_MIB = 8
# Advice that saves less of the job's time is not worth a user's trouble.
SAVING = 0.2

# No scout sees this loop, and no seed gives its order.
JOB = """
import pathlib, random, sys, time
root, log = sys.argv[1:]
files = list(pathlib.Path(root).glob("*/*.jpg"))
for _ in range(2):
    random.shuffle(files)
    for file in files:
        with open(log, "a") as out:
            print(len(file.read_bytes()), file=out)
        time.sleep(0.002)
"""


@dataclass(frozen=True)
class Setting:
    cache_bytes: float
    flags: tuple[str, ...] = ()
    logs_to_nas: bool = False


def _run(dataset: Path, setting: Setting) -> tuple[float, str]:
    """The command's time, and what foreread said."""
    with site("run", dataset, 0) as place, scratch() as work:
        log = (place.root if setting.logs_to_nas else work) / "losses.log"
        prefix = run_command(place.root, work, setting.cache_bytes, MEMORY_MIB, setting.flags)
        command = [*prefix, sys.executable, "-c", JOB, place.root, log]
        start = time.perf_counter()
        try:
            said = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=True).stderr
            return time.perf_counter() - start, said
        finally:
            log.unlink(missing_ok=True)


def _grow_cache(setting: Setting, said: str) -> Setting:
    (mebibytes,) = re.findall(r"--cache-size (\d+)MiB", said)
    return replace(setting, cache_bytes=int(mebibytes) * data.MIB)


def followed(trial: Trial) -> Outcome:
    dataset = data.classes(150 if trial.quick else 400)
    size = data.size(dataset)
    # For each kind: the words that give it, a setting that earns it, and how a user follows it.
    kinds: dict[str, tuple[str, Setting, Callable[[Setting, str], Setting]]] = {
        "a larger cache": ("--cache-size", Setting(size / 10), _grow_cache),
        "a higher limit": (
            "raise max-bandwidth",
            Setting(2 * size, ("--max-bandwidth=5MB/s",)),
            lambda setting, _: replace(setting, flags=("--max-bandwidth=1GB/s",)),
        ),
        "logs on a local disk": (
            "put logs",
            Setting(2 * size, logs_to_nas=True),
            lambda setting, _: replace(setting, logs_to_nas=False),
        ),
    }

    def measure(_: str) -> dict[str, float]:
        found = {"advice that remains": 0.0}
        for kind, (words, setting, follow) in kinds.items():
            before, said = _run(dataset, setting)
            if words not in said:
                raise RuntimeError(f"the job was not advised {kind}:\n{said}")
            after, said = _run(dataset, follow(setting, said))
            found |= {f"s before {kind}": before, f"time saved by {kind}": 1 - after / before}
            found["advice that remains"] += "advice:" in said
        return found

    samples = trial.each(measure, skip=("local", "nas", "rclone"), once=True)
    saved = [f"time saved by {kind}" for kind in kinds]
    return Outcome(
        "Two epochs in an unknown order, by a job that logs each step. It earns each kind of advice in turn, "
        "and then follows it.",
        samples,
        [
            *(Goal(what, median(samples, what), at_least=SAVING) for what in saved),
            Goal("advice that remains", median(samples, "advice that remains"), at_most=0),
        ],
    )
