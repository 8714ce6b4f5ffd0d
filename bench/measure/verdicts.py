"""Holds what `foreread run` says of a job against what a benchmark measured of it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "ms": 0.001, "s": 1, "%": 0.01}
UNITS_OF_LONG_TIMES = {"h": 3600, "m": 60, "s": 1}
COUNT, SIZE, SHARE = r"([\d,]+)", r"([\d.]+ \w*B)", r"([\d.]+%)"
TIME = r"([\d.]+ m?s|\d+[hm] \d+[ms])"

# The command also mounts and unmounts, which is not the job's time.
MOUNTING_SECONDS = 3
# A job also opens its manifests, and workers read past the end of an epoch that is cut short.
EXTRA_SHARE, EXTRA_READS = 0.1, 100
HIT_POINTS = 0.05


@dataclass(frozen=True)
class Measured:
    """A figure that is `None` is not checked."""

    seconds: float
    """Of the whole command."""
    nas_bytes: int
    """As the NAS counted them, once the command had ended."""
    epochs: int | None = None
    """Every pass over a dataset counts, a scan at the start too."""
    files: int | None = None
    """The whole files that the job read, each as often as it did so."""
    records: int | None = None
    """The samples that it read from inside large files."""
    hit_share: float | None = None
    """Of the samples, those that were read in less than a round trip."""
    read_seconds: float | None = None
    """The time that one of its workers spent in reading."""
    lost_seconds: float | None = None
    """How much longer it took than from the local disk."""
    is_serial: bool = False
    """One thread did all the reading, so each of its waits was lost."""


def _value(text: str) -> float:
    if long_time := re.fullmatch(r"(\d+)([hm]) (\d+)([ms])", text):
        large, large_unit, small, small_unit = long_time.groups()
        return int(large) * UNITS_OF_LONG_TIMES[large_unit] + int(small) * UNITS_OF_LONG_TIMES[small_unit]
    digits, unit = re.split(r"(?<=\d) ?(?=[^\d.,]|$)", text, maxsplit=1)
    return float(digits.replace(",", "")) * UNITS.get(unit, 1)


def lines(stderr: str) -> list[str]:
    """The verdict, out of all that the command and its job wrote."""
    return re.findall(r"^foreread: (.*)$", stderr, re.MULTILINE)


def figure(stderr: str, pattern: str) -> float | None:
    """The verdict's figure at the pattern's group, in bytes, seconds or as a share."""
    found = re.search(pattern, "\n".join(lines(stderr)), re.MULTILINE)
    return _value(found[1]) if found else None


def _claims(stderr: str, measured: Measured) -> Iterator[tuple[str, float | None, float, float]]:
    """Each figure of the verdict, with the least and the most that the measurements allow."""
    ran = figure(stderr, f"the job ran for {TIME}")
    yield "seconds", ran, measured.seconds * 0.99 - MOUNTING_SECONDS, measured.seconds * 1.01

    fetched = figure(stderr, f"{SIZE} fetched from the source")
    yield "bytes fetched", fetched, measured.nas_bytes * 0.95 - 2**20, measured.nas_bytes * 1.05 + 2**20

    if measured.epochs is not None:
        yield "epochs in the log", len(re.findall(r"epoch \d+ took", stderr)), 0, measured.epochs

    if measured.files is not None:
        reads = figure(stderr, f"^reads: (?:.* opens for )?{COUNT}")
        yield "files read", reads, measured.files * 0.98, measured.files * (1 + EXTRA_SHARE) + EXTRA_READS

    if measured.records is not None:
        records, spread = figure(stderr, f"^records: {COUNT}"), measured.records * EXTRA_SHARE + EXTRA_READS
        yield "records read", records, measured.records - spread, measured.records + spread

    if measured.hit_share is not None:
        label = "reads" if measured.records is None else "records"
        hits = figure(stderr, f"^{label}: .*? {SHARE} hits")
        # A fetch that is joined late is no hit, however short the wait.
        late = figure(stderr, f"^{label}: .*? {SHARE} late") or 0
        yield "share of hits", hits, measured.hit_share - HIT_POINTS - late, measured.hit_share + HIT_POINTS

    waits = [figure(stderr, f"{TIME} for {kind}") for kind in ("reads", "writes", "metadata")]
    waits.append(figure(stderr, f"^calls: about {TIME}"))
    slack = 0.05 * measured.seconds + 1
    if measured.read_seconds is not None:
        yield "seconds of waits for reads", waits[0], 0, measured.read_seconds * 1.25 + slack
    if measured.lost_seconds is not None:
        total = sum(wait or 0 for wait in waits)
        most = measured.lost_seconds * 1.25 + slack if measured.is_serial else math.inf
        yield "seconds of all waits", total, measured.lost_seconds * 0.75 - slack, most


def disagreements(stderr: str, measured: Measured) -> list[str]:
    """`stderr` is all that `foreread run` wrote there, at its default level of logging."""
    found = []
    for what, said, least, most in _claims(stderr, measured):
        if said is None:
            found.append(f"{what}: the verdict has no such figure")
        elif not least <= said <= most:
            found.append(f"{what}: it says {said:,.2f}, where {least:,.2f} to {most:,.2f} would be true")
    return found
