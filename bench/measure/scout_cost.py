"""Measures the scout's CPU time for each record that it names, and its memory."""

import argparse
import json
import random
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import data, jobs, records, scouts, verdicts
from .sites import USUAL, Site, machine, run_command, scratch, site
from .trial import Goal

READS, BATCH_SIZE, STEP_MS = 10_000, 25, 20
CACHE_BYTES = 100e6
# A scout that names nothing would cost little.
LEAST_HIT_SHARE = 0.9
# Runs differ by this much.
NOISE = 1.15


class Holes(records.Tokens):
    @staticmethod
    def write(root: Path, count: int) -> None:
        with open(root / "tokens.bin", "wb") as file:
            file.truncate(count * records.CONTEXT_BYTES)

    def verify(self, index: int, record: bytes) -> None:
        if record != bytes(records.CONTEXT_BYTES):
            raise ValueError(f"wrong bytes read for record {index} in {self.root}")


@dataclass(frozen=True)
class Case:
    format: type[records.Format]
    count: int
    most_us: float


CASES = {
    "tokens": Case(records.Tokens, 250_000, 150),
    "sparse-10gb": Case(Holes, 10**10 // records.CONTEXT_BYTES, 150),
    "sparse-1tb": Case(Holes, 10**12 // records.CONTEXT_BYTES, 150),
    "arrow": Case(records.Arrow, 25_000, 400),
    "lmdb": Case(records.Lmdb, 25_000, 400),
    "hdf5": Case(records.Hdf5, 25_000, 400),
    "zip": Case(records.Zip, 25_000, 400),
}


@dataclass
class Result:
    record_us: float
    """The scout's start is included."""
    memory_bytes: int
    hit_share: float


def train(case: Case, root: Path) -> None:
    from torch.utils.data import DataLoader

    # PyTorch's own sampler would hold a permutation of all the records.
    indices = random.sample(range(case.count), READS)
    loader = DataLoader(case.format(root, case.count), BATCH_SIZE, sampler=indices, num_workers=2)
    jobs.run_epoch(loader, Site(root), STEP_MS, USUAL.round_trip_ms)


def measure(name: str) -> Result:
    case = CASES[name]
    dataset = case.format.layout(case.count)
    if case.format is not Holes:
        data.read_all(dataset)
    with site("nas", dataset, 0) as place, scratch() as work:
        command = run_command(place.root, work, CACHE_BYTES)
        command += [sys.executable, "-m", "measure.scout_cost", name, "--train-on", place.root]
        with (
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job,
            scouts.watched(job.pid) as cost,
        ):
            said = job.communicate()[1]
    if job.returncode:
        sys.exit(f"{name} failed:\n{said[-4000:]}")
    hit_share = verdicts.figure(said, f"^records: .*? {verdicts.SHARE} hits") or 0
    return Result(1e6 * cost.cpu_seconds / READS, cost.resident_bytes + cost.page_table_bytes, hit_share)


def goals(results: dict[str, Result]) -> list[Goal]:
    found = []
    for name, result in results.items():
        found.append(Goal(f"{name}: µs for a record", result.record_us, at_most=CASES[name].most_us))
        found.append(Goal(f"{name}: share of hits", result.hit_share, at_least=LEAST_HIT_SHARE))
    if (small := results.get("sparse-10gb")) and (large := results.get("sparse-1tb")):
        found.append(Goal("time, 1 TB over 10 GB", large.record_us / small.record_us, at_most=NOISE))
        found.append(Goal("memory, 1 TB over 10 GB", large.memory_bytes / small.memory_bytes, at_most=NOISE))
    return found


def main() -> None:
    parser = argparse.ArgumentParser("bench/scout", description=__doc__)
    parser.add_argument("case", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--train-on", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.case) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    if args.train_on:
        train(CASES[args.case[0]], args.train_on)
        return

    results = {}
    for name in args.case or CASES:
        result = results[name] = measure(name)
        costs = f"{result.record_us:4.0f} µs a record  {result.memory_bytes / 1e6:4.0f} MB"
        print(f"{name:12} {costs}  {result.hit_share:.1%} hits", flush=True)
    judged = goals(results)
    if args.json:
        report: dict[str, Any] = {"version": 1, "machine": machine()}
        report["cases"] = {name: asdict(result) for name, result in results.items()}
        report["goals"] = [goal.as_json() for goal in judged]
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    if missed := [str(goal) for goal in judged if not goal.met]:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
