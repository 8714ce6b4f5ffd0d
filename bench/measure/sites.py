"""The four places that a job can read a dataset from, each set up cold."""

import json
import multiprocessing
import os
import platform
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil

from .data import HOME, MIB

T = TypeVar("T")
TARGETS = ("local", "nas", "rclone", "foreread")
TITLES = {
    "local": "local disk",
    "nas": "bare NAS",
    "rclone": "rclone",
    "foreread": "foreread",
    "run": "foreread run",
}
MOUNT_SECONDS = 120
DEFAULT_MEMORY_MIB = 256


@dataclass(frozen=True)
class Link:
    round_trip_ms: float = 5
    bytes_per_second: float = 1e9

    def flags(self) -> list[str]:
        return [
            f"--round-trip={round(self.round_trip_ms * 1000)}us",
            f"--bandwidth={self.bytes_per_second:.0f}",
        ]


USUAL = Link()
INSTANT = Link(0, 1e12)


@dataclass
class Site:
    root: Path
    nas: subprocess.Popen[str] | None = None
    daemon: subprocess.Popen[str] | None = None
    cache: Path | None = None
    log: list[str] = field(default_factory=list)
    """The daemon's log, once it has ended."""

    def counters(self, link: Link | None = None) -> dict[str, int]:
        """What the NAS has served. With `link`, it takes those costs from now on."""
        if not (self.nas and self.nas.stdin and self.nas.stdout):
            return {"operations": 0, "bytes_read": 0}
        print(*(link.flags() if link else []), file=self.nas.stdin, flush=True)
        return dict(json.loads(self.nas.stdout.readline()))

    def _family(self) -> list[Any]:
        if not self.daemon:
            return []
        daemon = psutil.Process(self.daemon.pid)
        return [daemon, *daemon.children(recursive=True)]

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._family())

    def written_bytes(self) -> int:
        return sum(process.io_counters().write_bytes for process in self._family())

    def cpu_seconds(self) -> float:
        return sum(_cpu_seconds(process.pid) for process in self._family())

    def user_cpu_seconds(self) -> float:
        return float(sum(process.cpu_times().user for process in self._family()))

    def nas_cpu_seconds(self) -> float:
        return _cpu_seconds(self.nas.pid) if self.nas else 0

    def status(self) -> dict[str, Any]:
        return dict(json.loads(subprocess.check_output([binary(), "status", self.root, "--json"])))


def _cpu_seconds(pid: int) -> float:
    # The kernel's number for a process's CPU clock, which is far finer than the ticks in /proc.
    return time.clock_gettime((~pid << 3) | 2)


def empty_request_us(path: str | Path, pause: float = 0) -> float:
    """The median cost of a FUSE request that foreread refuses at sight, each after `pause` idle seconds."""
    with open(path, "rb", buffering=0) as file:

        def ask() -> float:
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            os.isatty(file.fileno())
            return time.perf_counter() - start

        return statistics.median(ask() for _ in range(200)) * 1e6


def binary() -> str:
    return os.environ["FOREREAD"]


@contextmanager
def scratch() -> Iterator[Path]:
    HOME.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(dir=HOME))
    try:
        yield work
    finally:
        # Were a mount to outlive its daemon, this must not reach through it to the dataset.
        subprocess.run(["rm", "-rf", "--one-file-system", work])


@contextmanager
def mounted(
    command: Sequence[str | Path], point: Path, logged: list[str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    point.mkdir(exist_ok=True)
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile("w+") as log:
        daemon = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        try:
            deadline = time.monotonic() + MOUNT_SECONDS
            while not os.path.ismount(point):
                if daemon.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not mount: {log.read()[-1000:]}")
                time.sleep(0.005)
            yield daemon
        finally:
            daemon.terminate()
            with suppress(subprocess.TimeoutExpired):
                daemon.wait(30)
            daemon.kill()
            daemon.communicate()
            subprocess.run(["fusermount3", "-uz", point], capture_output=True)
            if logged is not None:
                log.seek(0)
                logged += log


def _cache_flags(cache_bytes: float, memory_mib: int) -> list[str]:
    extra = shlex.split(os.environ.get("BENCH_FLAGS", ""))
    return [f"--cache-size={_mebibytes(cache_bytes)}MiB", f"--memory={memory_mib}MiB", *extra]


def _mebibytes(size: float) -> int:
    return max(1, round(size / MIB))


def run_command(
    source: Path, work: Path, cache_bytes: float, memory_mib: int = 32, flags: Sequence[str] = ()
) -> list[str | Path]:
    """What goes in front of a job."""
    sizes = _cache_flags(cache_bytes, memory_mib)
    return [binary(), "run", source, "--cache-dir", work / "cache", *sizes, *flags, "--"]


def cache_command(
    target: str, source: Path, work: Path, cache_bytes: float, memory_mib: int
) -> list[str | Path]:
    places: list[str | Path] = ["mount", source, work / "mount", "--cache-dir", work / "cache"]
    if target == "foreread":
        return [binary(), *places, *_cache_flags(cache_bytes, memory_mib)]
    if not shutil.which("rclone"):
        sys.exit("rclone is not installed: install it, or leave it out with --targets")
    mib = _mebibytes(cache_bytes)
    flags = (
        f"--config=/dev/null --vfs-cache-mode=full --vfs-cache-max-size={mib}M --vfs-cache-poll-interval=2s "
        "--dir-cache-time=1h --attr-timeout=1h --vfs-fast-fingerprint --no-checksum --vfs-read-ahead=64M"
    )
    return ["rclone", *places, *flags.split()]


@contextmanager
def site(
    target: str,
    dataset: Path,
    cache_bytes: float,
    link: Link | None = USUAL,
    memory_mib: int = 32,
    flags: Sequence[str] = (),
    program: Path | None = None,
) -> Iterator[Site]:
    """`memory_mib` is small, so that RAM does not stand in for prediction. No `link` means no NAS.

    For the target `run`, it is the bare NAS, and `run_command` goes in front of the job.
    """
    with scratch() as work, ExitStack() as mounts:
        place = Site(dataset)
        if target != "local" and link:
            place.root = work / "nas"
            command: list[str | Path] = [os.environ["SLOWFS"], dataset, place.root, *link.flags()]
            place.nas = mounts.enter_context(mounted(command, place.root))
        if target in ("rclone", "foreread"):
            command = [*cache_command(target, place.root, work, cache_bytes, memory_mib), *flags]
            command[0] = program or command[0]
            place.root, place.cache = work / "mount", work / "cache"
            place.daemon = mounts.enter_context(mounted(command, place.root, place.log))
        yield place


def in_child(job: Callable[[Callable[[T], None]], None]) -> T:
    """Runs a job in a new process, with its own pid and seeds, and returns the first thing it reports."""
    context = multiprocessing.get_context("fork")
    results, outlet = context.Pipe(duplex=False)
    child = context.Process(target=job, args=(outlet.send,))
    child.start()
    outlet.close()
    try:
        result: T = results.recv()
    except EOFError:
        raise RuntimeError("the job failed; its traceback is above") from None
    finally:
        child.join(0.2)
        child.kill()
        child.join()
    return result


def machine() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {
        "cpu": next((line.partition(":")[2].strip() for line in lines if "model name" in line), "unknown"),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "kernel": platform.release(),
        "foreread": subprocess.check_output([binary(), "--version"], text=True).strip(),
    }


def parse_targets(text: str, known: Sequence[str] = TARGETS) -> list[str]:
    chosen = text.split(",")
    if unknown := set(chosen) - set(known):
        sys.exit(f"no target {unknown.pop()!r}; choose from {','.join(known)}")
    return [target for target in known if target in chosen]
