"""Trains on four mounts of one NAS, with and without a shared cache, beside the simulator's forecast."""

import argparse
import bisect
import json
import math
import os
import secrets
import statistics
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import data, ranks
from .sites import Link, Site, binary, machine, scratch, site
from .trial import Goal
from .valkey import valkey

Run = dict[str, Any]

NODES = 4
FILES = 5000
CACHE_SHARE = 0.05
MEMORY_MIB = 16
LINK_SHARE = 1 / 3


@dataclass(frozen=True)
class Case:
    title: str
    tier_share: float = 0
    """Valkey's `maxmemory`, as a share of the dataset's bytes."""
    servers: int = 1
    frozen: bool = False
    epochs: int = 2


# A tier that holds the dataset needs room for Valkey's allocator, and for shards that fill unevenly.
WHOLE = 1.3
CASES = {
    "local": Case("local disk"),
    "no-tier": Case("no shared cache", epochs=3),
    "whole": Case("a shared cache that holds the dataset", WHOLE),
    "half": Case("a shared cache of half the dataset's size", 0.5),
    "cluster": Case("the whole cache, on a cluster of three", WHOLE, servers=3),
    "frozen": Case("the whole cache, and a frozen dataset", WHOLE, frozen=True),
    "killed": Case("the whole cache, killed a third of the way through epoch 2", WHOLE, epochs=3),
}


def later_step_ends(run: Run) -> list[float]:
    """In seconds from the start of epoch 2."""
    ends: list[float] = []
    start = 0
    for epoch in run["epochs"][1:]:
        ends += [start + end for end in epoch["step_ends"]]
        start += epoch["seconds"]
    return ends


class Bench:
    def __init__(self, quick: bool) -> None:
        self.files = FILES // 5 if quick else FILES
        self.settle_seconds = 1 if quick else 5
        self.dataset = data.classes(self.files)
        self.bytes = data.size(self.dataset)
        self.cache_bytes = round(self.bytes * CACHE_SHARE / data.MIB) * data.MIB
        steps = math.ceil(self.files / NODES / ranks.BATCH_SIZE)
        self.kill_step = steps // 3
        self.link = Link(bytes_per_second=round(self.bytes / (steps * ranks.STEP_MS / 1000) * LINK_SHARE))

    def measure(self, name: str) -> Run:
        case = CASES[name]
        with ExitStack() as stack:
            if name == "local":
                data.read_all(self.dataset)
                epochs = ranks.train([self.dataset] * NODES, Site(self.dataset), case.epochs, lambda *_: None)
                return {"epochs": [asdict(epoch) for epoch in epochs]}
            # slowfs drops a file's pages at each open, so no mount gets bytes that another has read.
            nas = stack.enter_context(site("nas", self.dataset, 0, self.link))
            flags, tier = [], None
            if case.tier_share:
                tier = stack.enter_context(valkey(round(self.bytes * case.tier_share), case.servers))
                key = stack.enter_context(scratch()) / "key"
                key.write_text(secrets.token_hex())
                flags += [f"--shared-cache={tier.url}", f"--shared-cache-key={key}"]
            if case.frozen:
                view = stack.enter_context(scratch()) / "frozen"
                freeze = [binary(), "freeze", str(nas.root), f"--output={view}"]
                subprocess.run(freeze, stdout=subprocess.DEVNULL, check=True, timeout=ranks.JOB_SECONDS)
                flags.append(f"--frozen={view}")
            mounts = [
                stack.enter_context(site("foreread", nas.root, self.cache_bytes, None, MEMORY_MIB, flags))
                for _ in range(NODES)
            ]

            def on_step(epoch: int, step: int) -> None:
                if tier and name == "killed" and (epoch, step) == (1, self.kill_step):
                    tier.kill()

            epochs = ranks.train([mount.root for mount in mounts], nas, case.epochs, on_step)
            run: Run = {"epochs": [asdict(epoch) for epoch in epochs]}
            statuses = [mount.status() for mount in mounts]
            run["streams"] = [stream["sentence"] for status in statuses for stream in status["streams"]]
            if tier:
                run["shared_cache"] = [status["shared_cache"] for status in statuses]
            if tier and name != "killed":
                run["valkey"] = {field: tier.total(field) for field in ("used_memory", "evicted_keys")}
        run["warnings"] = [line.strip() for mount in mounts for line in mount.log if " WARN " in line]
        return run

    def simulate(self, name: str) -> Run | None:
        """The simulator knows no faults."""
        if name == "killed":
            return None
        case = CASES[name]
        flags = (
            f"--json --nodes={NODES} --files={self.files} --file-size={self.bytes // self.files} "
            f"--epochs={case.epochs} --workers={ranks.WORKERS} --batch-size={ranks.BATCH_SIZE} "
            f"--step={ranks.STEP_MS}ms --cache-size={self.cache_bytes} --memory={MEMORY_MIB}MiB "
        )
        if name == "local":
            flags += "--policy=none --nas-round-trip=0 --nas-bandwidth=1TB/s"
        else:
            flags += (
                f"--policy=foreread --nas-round-trip={self.link.round_trip_ms:g}ms "
                f"--nas-bandwidth={self.link.bytes_per_second} "
                f"--shared-cache-size={round(self.bytes * case.tier_share)}{' --frozen' * case.frozen}"
            )
        run = json.loads(subprocess.check_output([binary(), "sim", *flags.split()]))["runs"][-1]
        # From a local disk, what it calls the NAS is that disk.
        nodes = 0 if name == "local" else NODES
        epochs = [
            {"seconds": epoch["seconds"]} | {key: epoch[key] * nodes for key in ("nas_bytes", "nas_calls")}
            for epoch in run["epochs"]
        ]
        return {"command": f"foreread sim {flags}", "epochs": epochs}

    def speed_after_kill(self, killed: Run, without: Run) -> float:
        """Fits a line through the same steps of both, as steps come in bursts on a full link."""
        ends, others = later_step_ends(killed), later_step_ends(without)
        first = bisect.bisect(ends, ends[self.kill_step] + self.settle_seconds, hi=len(ends) - 2)
        steps = range(first, len(ends))
        after, usual = (statistics.linear_regression(steps, times[first:]).slope for times in (ends, others))
        return usual / after

    def goals(self, runs: dict[str, Run]) -> Iterator[Goal]:
        for name, run in runs.items():
            last = run["epochs"][1]
            share = f"{name}: NAS bytes in epoch 2, as a share of the dataset", last["nas_bytes"] / self.bytes
            if name == "no-tier":
                # Any less, and a cache that real nodes lack would be flattering the other cases.
                yield Goal(*share, at_least=1 - 2 * CACHE_SHARE)
            elif name == "half":
                yield Goal(*share, at_most=0.55)
            elif name == "killed":
                samples = sum(epoch["samples"] for epoch in run["epochs"])
                yield Goal(
                    "killed: samples not read and verified",
                    CASES[name].epochs * self.files - samples,
                    at_most=0,
                )
                speed = self.speed_after_kill(run, runs["no-tier"]) if "no-tier" in runs else None
                what = f"killed: speed from {self.settle_seconds} s after the kill, against no-tier"
                yield Goal(what, speed, at_least=1)
            elif name != "local":
                yield Goal(*share, at_most=0.02)
                speed = runs["local"]["epochs"][1]["seconds"] / last["seconds"] if "local" in runs else None
                yield Goal(f"{name}: speed of epoch 2, against local", speed, at_least=0.9)

    def show(self, run: Run, local: Run | None) -> None:
        def figures(epoch: Run) -> str:
            share = epoch["nas_bytes"] / self.bytes
            return f"{epoch['seconds']:5.1f} s  NAS read {share:6.1%}, {epoch['nas_calls']:6,} calls"

        for at, epoch in enumerate(run["epochs"]):
            speed = (
                f"  {local['epochs'][min(at, 1)]['seconds'] / epoch['seconds']:.2f} of local speed"
                if local
                else ""
            )
            print(f"   epoch {at + 1}   {figures(epoch)}{speed}  CPU {epoch['cpu']:.0%}")
            if run["simulated"]:
                print(f"   simulated {figures(run['simulated']['epochs'][at])}")
        if "shared_cache" in run:
            names = ("hits", "misses", "errors")
            counts = [f"{sum(mount[name] for mount in run['shared_cache']):,} {name}" for name in names]
            if held := run.get("valkey"):
                counts.append(f"{held['evicted_keys']:,} evictions")
                counts.append(f"memory {held['used_memory'] / self.bytes:.0%} of the dataset")
            print(f"   shared cache: {', '.join(counts)}")
        if warnings := run.get("warnings"):
            print(f"   warnings from the mounts: {len(warnings)}; the first: {warnings[0]}")


def main() -> None:
    parser = argparse.ArgumentParser("bench/nodes", description=__doc__)
    parser.add_argument("case", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="a fifth of the files, as a smoke test")
    parser.add_argument("--json", type=Path, help="write the results here")
    args = parser.parse_args()
    if unknown := set(args.case) - set(CASES):
        parser.error(f"no case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}; name a file in a directory that you may write in")

    bench = Bench(args.quick)
    terms = (
        f"{NODES} ranks, {bench.files:,} files, {bench.bytes / 1e6:,.0f} MB; caches of {CACHE_SHARE:.0%}; "
        f"NAS {bench.link.round_trip_ms:g} ms away at {bench.link.bytes_per_second / 1e6:.1f} MB/s"
    )
    print(terms)
    runs: dict[str, Run] = {}
    failed = []
    for name in (name for name in CASES if name in (args.case or CASES)):
        print(f"== {name}: {CASES[name].title}", flush=True)
        try:
            runs[name] = bench.measure(name) | {"simulated": bench.simulate(name)}
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        bench.show(runs[name], runs.get("local"))
    print("== goals")
    goals = list(bench.goals(runs))
    for goal in goals:
        print(f"   {goal}")
    if args.json:
        results = {
            "version": 1,
            "terms": terms,
            "quick": args.quick,
            "machine": machine(),
            "dataset_bytes": bench.bytes,
            "cases": runs,
            "failed": failed,
            "goals": [goal.as_json() for goal in goals],
        }
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    if not args.quick and any(goal.met is False for goal in goals):
        sys.exit("short of a goal")


if __name__ == "__main__":
    main()
