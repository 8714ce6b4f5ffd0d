"""Measures foreread against each of its goals, beside the local disk, the bare NAS and rclone."""

import argparse
import json
import statistics
import sys
import textwrap
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .rows import advice, epochs, frozen, large, node, scale, shares, small, start
from .sites import TARGETS, TITLES, machine, parse_targets
from .trial import Outcome, Trial, number

ROWS: dict[str, Callable[[Trial], Outcome]] = {
    "cold-read": large.cold_read,
    "cold-mmap": large.cold_mmap,
    "sparse": large.sparse,
    "warm-large": large.warm,
    "checkpoint": large.checkpoint,
    "warm-small": small.warm,
    "warm-deep": small.warm_deep,
    "walk": small.walk,
    "label-scan": small.label_scan,
    "repeated-start": start.repeated_start,
    "no-compute": epochs.no_compute,
    "no-compute-far": epochs.no_compute_far,
    "in-flight": node.in_flight,
    "lock-times": node.lock_times,
    "shares": shares.shares,
    "slow-link": epochs.slow_link,
    "ssd-writes": epochs.ssd_writes,
    "memory": scale.memory,
    "simulator": scale.simulator,
    "remount": scale.remount,
    "frozen": frozen.view,
    "idle": epochs.idle,
    "advice": advice.followed,
}


def show(outcome: Outcome) -> None:
    print(textwrap.fill(outcome.method, 110, initial_indent="   ", subsequent_indent="   "))
    for quantity, targets in outcome.samples.items():
        cells = []
        for target, values in targets.items():
            spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
            cells.append(f"{TITLES[target]} {number(statistics.median(values))}{spread}")
        print(f"   {quantity}: {'; '.join(cells)}")
    for goal in outcome.goals:
        print(f"   {goal}")


def main() -> None:
    parser = argparse.ArgumentParser("bench/limits", description=__doc__)
    parser.add_argument("row", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--targets", type=parse_targets, default=TARGETS, help=f"of {','.join(TARGETS)}")
    parser.add_argument("--repeats", type=int, choices=range(1, 101), metavar="N", help="default: 3")
    parser.add_argument("--quick", action="store_true", help="a sixteenth of the size, once, as a smoke test")
    parser.add_argument("--json", type=Path, help="write the results here, beside those of other rows")
    args = parser.parse_args()
    if unknown := set(args.row) - set(ROWS):
        parser.error(f"no row {unknown.pop()!r}; choose from {', '.join(ROWS)}")

    trial = Trial(args.targets, args.repeats or (1 if args.quick else 3), args.quick)
    results: dict[str, Any] = (
        json.loads(args.json.read_text()) if args.json and args.json.exists() else {"version": 1, "rows": {}}
    )
    short = []
    for name in args.row or ROWS:
        print(f"== {name}", flush=True)
        began = time.monotonic()
        try:
            outcome = ROWS[name](trial)
        except Exception:
            traceback.print_exc()
            short.append(f"{name} (failed)")
            continue
        show(outcome)
        print(f"   took {time.monotonic() - began:.0f} s", flush=True)
        if not args.quick and any(goal.met is False for goal in outcome.goals):
            short.append(name)
        goals = [goal.as_json() for goal in outcome.goals]
        results["rows"][name] = asdict(outcome) | {"goals": goals, "quick": args.quick, "machine": machine()}
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    if short:
        sys.exit(f"short of the goal: {', '.join(short)}")


if __name__ == "__main__":
    main()
