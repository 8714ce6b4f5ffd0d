"""A job's start, when its Python environment is on the NAS."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ..sites import DEFAULT_MEMORY_MIB, INSTANT, USUAL, Link, cache_command, mounted, run_command, scratch
from ..trial import Goal, Outcome, Trial, versus

CACHE_BYTES = 8e9
ENVIRONMENT = Path(sys.prefix)


def _time_import(module: str, environment: Path, prefix: Sequence[str | Path] = ()) -> float:
    python = environment / Path(sys.executable).relative_to(ENVIRONMENT)
    # No bytecode is written, as that would change the environment between runs.
    code = f"import {module}; print({module}.__file__, flush=True); import os; os._exit(0)"
    start = time.perf_counter()
    quiet = os.environ | {"FOREREAD_LOG": "warn"}
    with subprocess.Popen(
        [*prefix, python, "-Bc", code], stdout=subprocess.PIPE, text=True, env=quiet
    ) as job:
        origin = job.stdout.readline() if job.stdout else ""
        seconds = time.perf_counter() - start
    if not Path(origin).is_relative_to(environment):
        raise RuntimeError(f"{python} did not import {module} from its own environment")
    return seconds


def _start(module: str, target: str, work: Path, link: Link) -> float:
    """The NAS is mounted anew, so the kernel remembers nothing of it. The cache in `work` is kept."""
    nas = work / "nas"
    with mounted([os.environ["SLOWFS"], ENVIRONMENT, nas, *link.flags()], nas):
        if target == "rclone":
            command = cache_command(target, nas, work, CACHE_BYTES, 0)
            with mounted([*command, "--copy-links", "--file-perms=0777", "--quiet"], work / "mount"):
                return _time_import(module, work / "mount")
        prefix = run_command(nas, work, CACHE_BYTES, DEFAULT_MEMORY_MIB) if target == "foreread" else []
        return _time_import(module, nas, prefix)


def repeated_start(trial: Trial) -> Outcome:
    module = "numpy" if trial.quick else "torch"

    def measure(target: str) -> dict[str, float]:
        if target == "local":
            _time_import(module, ENVIRONMENT)
            return {"s": _time_import(module, ENVIRONMENT)}
        with scratch() as work:
            if target != "nas":
                _start(module, target, work, INSTANT)
            return {"s": _start(module, target, work, USUAL)}

    samples = trial.each(measure, skip=() if trial.quick else ("rclone",), slow=("nas", "rclone"))
    return Outcome(
        f"From starting Python until `import {module}` ends, with the whole environment on a new mount of "
        "the NAS. An earlier start has filled the cache. The time for `foreread run` to mount is included. "
        "The bare NAS is timed once. rclone would take minutes, and runs only with --quick.",
        samples,
        [Goal("time / the local disk's", versus(samples, "s", "local"), at_most=3)],
    )
