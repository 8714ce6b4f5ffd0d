"""Times each feature on a large and a small input, and prints one Markdown table, the widest gap first."""

import argparse
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from . import libraries, limits, nodes, race, table
from .scenarios import SCENARIOS

# For each size: the seconds for which a job is timed on the bare NAS and on rclone.
SIZES = {"large": 3, "small": 1}
SUITES: dict[str, tuple[Callable[[], None], Iterable[str]]] = {
    "race": (race.main, SCENARIOS),
    "limits": (limits.main, limits.ROWS),
    "nodes": (nodes.main, [case for case in nodes.CASES if case != "local"]),
    "libraries": (libraries.main, libraries.JOBS),
}
PIECES = [f"{suite}:{part}" for suite, (_, parts) in SUITES.items() for part in parts]
# One for each feature. The others are variants of these, or costs that have no baseline.
USUAL = {
    "race": "seeded inferred hinted lora tokens arrow lmdb hdf5 zip video",
    "limits": "cold-read sparse warm-large checkpoint warm-small walk label-scan repeated-start no-compute "
    "slow-link shares frozen advice",
    "nodes": "whole",
    "libraries": "diffusers",
}
UNMOUNT_SECONDS = 40


def arguments(piece: str, size: str) -> list[str]:
    suite, part = piece.split(":")
    given = [part]
    if suite == "race":
        given.append(f"--patience={SIZES[size]}")
    elif suite == "limits":
        given.append("--repeats=1")
    elif suite == "nodes":
        given += ["local", "no-tier"] if part == "killed" else ["local"]
    return given + ["--quick"] * (size == "small")


def _become(piece: str, size: str, result: Path) -> None:
    os.setpgrp()
    with open(result.with_suffix(".log"), "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv[1:] = [*arguments(piece, size), f"--json={result}"]
    main, _ = SUITES[piece.split(":")[0]]
    main()


def run(piece: str, size: str, result: Path, limit: float) -> None:
    """In a process of its own, so that a crash or a hang costs one row. A fork need not import torch anew."""
    child = multiprocessing.get_context("fork").Process(target=_become, args=(piece, size, result))
    child.start()
    assert child.pid
    try:
        child.join(limit)
    finally:
        # An interrupt lets it unmount.
        for ending in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(child.pid, ending)
            child.join(UNMOUNT_SECONDS)


def chosen(names: Sequence[str]) -> list[str]:
    usual = [f"{suite}:{part}" for suite, parts in USUAL.items() for part in parts.split()]
    pieces = [piece for name in names for piece in PIECES if name in (piece, piece.split(":")[0])]
    return pieces or usual


def has_no_gap(results: Path, piece: str) -> bool:
    """Beside the large input, the table shows only the gap of the small one."""
    return table.read(results / "large").get(piece, table.Row()).gap is None


def main() -> None:
    parser = argparse.ArgumentParser("bench/all", description=__doc__)
    parser.add_argument("results", type=Path, help="a directory; a piece that has a result there is not run")
    parser.add_argument(
        "piece", nargs="*", help=f"a whole command, or of {', '.join(PIECES)} (default: one for each feature)"
    )
    parser.add_argument("--size", choices=SIZES, help="run and show only this size")
    parser.add_argument("--table", action="store_true", help="run nothing, and print the results so far")
    parser.add_argument("--limit", type=float, default=600, metavar="SECONDS", help="for one piece")
    args = parser.parse_intermixed_args()
    if unknown := set(args.piece) - {*PIECES, *SUITES}:
        parser.error(f"no piece {unknown.pop()!r}; choose from {', '.join(PIECES)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    sizes = [args.size] if args.size else list(SIZES)
    for size in [] if args.table else sizes:
        (args.results / size).mkdir(parents=True, exist_ok=True)
        for piece in chosen(args.piece):
            result = args.results.resolve() / size / f"{piece.replace(':', '-')}.json"
            if table.has_result(result) or (size != sizes[0] and has_no_gap(args.results, piece)):
                continue
            result.unlink(missing_ok=True)
            start = time.monotonic()
            run(piece, size, result, args.limit)
            outcome = "" if table.has_result(result) else f"; FAILED, see {result.with_suffix('.log')}"
            print(f"{piece} ({size}): {time.monotonic() - start:.0f} s{outcome}", file=sys.stderr)

    rows = [table.read(args.results / size) for size in sizes]
    print(table.markdown(*rows))
    if any(row.failure for each in rows for row in each.values()):
        sys.exit("some pieces failed; the same command runs them again")


if __name__ == "__main__":
    main()
