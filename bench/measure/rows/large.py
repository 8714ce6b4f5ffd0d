"""Large files: read, mapped and written."""

import mmap
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil

from .. import data
from ..data import MIB, TENSOR_BYTES
from ..sites import DEFAULT_MEMORY_MIB, INSTANT, USUAL, Link, empty_request_us, scratch, site
from ..trial import Goal, Outcome, Samples, Trial, median, ratio, versus

LINK = Link(bytes_per_second=400e6)
NAME = "model.safetensors"


def _size(trial: Trial) -> int:
    return trial.scaled(2048 * MIB)


def _read(path: Path, go_on: Callable[[], bool] = lambda: True) -> dict[str, float]:
    buffer, start = bytearray(MIB), time.perf_counter()
    with open(path, "rb", buffering=0) as file:
        total = len(file.read(1))
        first = time.perf_counter() - start
        while go_on() and (count := file.readinto(buffer)):
            total += count
    return {"MB/s": total / 1e6 / (time.perf_counter() - start), "first byte, ms": first * 1000}


def _load(path: Path, threads: int, go_on: Callable[[], bool]) -> float:
    """Copies each tensor out of a mapping, as safetensors does. Returns MB/s."""
    start = time.perf_counter()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:

        def copy(offset: int) -> int:
            done = 0
            target = numpy.empty(MIB, numpy.uint8)
            while done < TENSOR_BYTES and go_on():
                target[:] = numpy.frombuffer(mapped, numpy.uint8, MIB, offset + done)
                done += MIB
            return done

        with ThreadPoolExecutor(threads) as pool:
            first = 8 + int.from_bytes(mapped[:8], "little")
            total = sum(pool.map(copy, range(first, len(mapped), TENSOR_BYTES)))
    return total / 1e6 / (time.perf_counter() - start)


def _cold_reads(trial: Trial) -> Samples:
    root = data.weights(_size(trial))

    def measure(target: str) -> dict[str, float]:
        # The NAS's own disk is not under test, so its copy is in RAM.
        data.drop_pages(root) if target == "local" else _read(root / NAME)
        with site(target, root, 2 * _size(trial), LINK, DEFAULT_MEMORY_MIB) as place:
            return _read(place.root / NAME, trial.go_on(target))

    if "cold-read" not in trial.earlier:
        trial.earlier["cold-read"] = trial.each(measure)
    return trial.earlier["cold-read"]


def cold_read(trial: Trial) -> Outcome:
    samples = _cold_reads(trial)
    whole_ms = _size(trial) / LINK.bytes_per_second * 1000
    return Outcome(
        f"A cold {_size(trial) // MIB} MiB file, read in order on a 400 MB/s link. {trial.sampled}",
        samples,
        [
            Goal("share of the link", ratio(median(samples, "MB/s"), 400), at_least=0.92),
            Goal("first byte / whole file", ratio(median(samples, "first byte, ms"), whole_ms), at_most=0.05),
        ],
    )


def cold_mmap(trial: Trial) -> Outcome:
    root, read = data.weights(_size(trial)), median(_cold_reads(trial), "MB/s")

    def measure(target: str) -> dict[str, float]:
        data.drop_pages(root) if target == "local" else _read(root / NAME)
        with site(target, root, 2 * _size(trial), LINK, DEFAULT_MEMORY_MIB) as place:
            found = {"MB/s": _load(place.root / NAME, 8, trial.go_on(target))}
            if target == "foreread":
                found["fetched / size"] = place.counters()["bytes_read"] / _size(trial)
            return found

    samples = trial.each(measure)
    return Outcome(
        f"The same cold file mapped, and its 8 MiB tensors copied out by 8 threads. {trial.sampled}",
        samples,
        [
            Goal("time / that of cold-read", ratio(read, median(samples, "MB/s")), at_most=1.3),
            Goal("fetched / size", median(samples, "fetched / size"), at_most=1.1),
        ],
    )


def sparse(trial: Trial) -> Outcome:
    size = _size(trial)
    root = data.weights(size)

    def measure(target: str) -> dict[str, float]:
        offsets = random.Random(0).sample(range(0, size - MIB, 4096), 300)
        data.drop_pages(root) if target == "local" else _read(root / NAME)
        with site(target, root, size / 8, LINK) as place, open(place.root / NAME, "rb", buffering=0) as file:
            go_on, start = trial.go_on(target), time.perf_counter()
            reads = [os.pread(file.fileno(), 16384, offset) for offset in offsets if go_on()]
            found = {"reads/s": len(reads) / (time.perf_counter() - start)}
            if target == "foreread":
                found["an empty request, µs"] = empty_request_us(file.name, LINK.round_trip_ms / 1000)
            return found

    samples = trial.each(measure)
    return Outcome(
        f"300 random reads of 16 KiB in a file of 8 times the cache. {trial.sampled}",
        samples,
        [Goal("rate / the bare NAS's", versus(samples, "reads/s", "nas"), at_least=1)],
    )


def warm(trial: Trial) -> Outcome:
    size = _size(trial) // 2
    root = data.weights(size)

    def measure(target: str) -> dict[str, float]:
        with site(target, root, 2 * size, INSTANT, DEFAULT_MEMORY_MIB) as place:
            path, found = place.root / NAME, {}
            if target != "nas":
                _read(path)
            place.counters(USUAL)
            if place.cache:
                data.drop_pages(place.cache)
                data.drop_pages(place.root)
                before = psutil.virtual_memory().cached + place.resident_bytes()
                _read(path)
                found["copies in RAM"] = (
                    psutil.virtual_memory().cached + place.resident_bytes() - before
                ) / size
            else:
                # Both sides' pages then come from reads, and so in folios of the same size.
                data.drop_pages(root)
                _read(root / NAME)
            passes = range(1 if target == "nas" else 3)
            found["read, MB/s"] = max(_read(path, trial.go_on(target))["MB/s"] for _ in passes)
            found["mmap, MB/s"] = max(_load(path, 1, trial.go_on(target)) for _ in passes)
            if target == "foreread":
                found["passthrough"] = float(place.status()["passthrough"])
            return found

    samples = trial.each(measure)
    return Outcome(
        f"A cached {size // MIB} MiB file whose pages are in RAM, best of three passes. Copies in RAM is the "
        f"growth of the page cache and the daemon over one read from disk. {trial.sampled}",
        samples,
        [
            Goal("read / the local disk's", versus(samples, "read, MB/s", "local"), at_least=0.9),
            Goal("mmap / the local disk's", versus(samples, "mmap, MB/s", "local"), at_least=0.9),
            Goal("copies in RAM", median(samples, "copies in RAM"), at_most=1.1),
        ],
    )


def checkpoint(trial: Trial) -> Outcome:
    size, block = _size(trial) // 2, random.randbytes(TENSOR_BYTES)

    def measure(target: str) -> dict[str, float]:
        with scratch() as root, site(target, root, 2 * size, LINK, DEFAULT_MEMORY_MIB) as place:
            start = time.perf_counter()
            with open(place.root / "checkpoint.pt", "wb") as file:
                total = sum(file.write(block) for _ in range(size // len(block)))
                file.flush()
                os.fsync(file)
            return {"MB/s": total / 1e6 / (time.perf_counter() - start)}

    samples = trial.each(measure)
    return Outcome(
        f"{size // MIB} MiB written, synced and closed, on a 400 MB/s link. "
        "rclone returns before the file is on the NAS.",
        samples,
        [Goal("rate / the bare NAS's", versus(samples, "MB/s", "nas"), at_least=0.9)],
    )
