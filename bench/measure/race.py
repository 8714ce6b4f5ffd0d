"""Runs real loaders from the local disk, the bare NAS, rclone and foreread, each starting cold."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from . import chart, data, scenarios, verdicts
from .scenarios import SCENARIOS, Scenario
from .sites import INSTANT, TITLES, Link, Site, machine, parse_targets, run_command, scratch, site
from .trial import Goal, ratio

Run = dict[str, Any]

# `foreread` is a mount, where the job has no scout.
TARGETS = tuple(TITLES)
USUAL_TARGETS = ("local", "nas", "rclone", "run")


def _job(prefix: list[str | Path], arguments: list[str], reports: int, log: Path) -> None:
    """Only `foreread run` needs a new Python. The others are spared the seconds of its imports."""
    os.dup2(reports, sys.stdout.fileno())
    with open(log, "w") as errors:
        os.dup2(errors.fileno(), sys.stderr.fileno())
    if prefix:
        os.execv(prefix[0], (*prefix, sys.executable, "-m", scenarios.__name__, *arguments))
    scenarios.main(arguments)


def follow(prefix: list[str | Path], arguments: list[str], place: Site, link: Link, log: Path) -> Run:
    """Runs a job, and gathers its reports. From the first, which ends the set-up, the NAS has `link`."""
    result: Run = {"epochs": []}
    served, start = 0, time.perf_counter()
    inlet, outlet = os.pipe()
    job = multiprocessing.get_context("fork").Process(target=_job, args=(prefix, arguments, outlet, log))
    job.start()
    os.close(outlet)
    with open(inlet) as reports:
        for report in map(json.loads, reports):
            before, served = served, place.counters(link)["bytes_read"]
            if "epoch" in report:
                result["epochs"].append(report["epoch"] | {"nas_bytes": served - before})
            else:
                result |= report
    job.join()
    if job.exitcode:
        raise RuntimeError(f"the job failed:\n{log.read_text()[-4000:]}")
    return result | {"seconds": time.perf_counter() - start, "nas_bytes": place.counters()["bytes_read"]}


def local_runs(runs: dict[str, list[Run]], epochs: int) -> list[Run] | None:
    """Those of an earlier race may have too few epochs."""
    return runs["local"] if "local" in runs and len(runs["local"][0]["epochs"]) >= epochs else None


def run(
    name: str, scenario: Scenario, target: str, epochs: int, patience: float | None, local: list[Run] | None
) -> Run:
    link, is_scaled = Link(scenario.round_trip_ms), patience and target in ("nas", "rclone")
    dataset = scenario.layout(scenario.samples)
    size = data.size(dataset)
    cache_bytes = size * scenario.cache_share
    data.read_all(dataset)  # Neither the NAS's own disk nor the local one is under test.
    with site(target, dataset, cache_bytes, INSTANT if is_scaled else link) as place, scratch() as work:
        prefix = run_command(place.root, work, cache_bytes, flags=scenario.flags) if target == "run" else []
        arguments = [name, str(place.root), str(scenario.samples), str(epochs)]
        arguments += ["--status"] if target in ("foreread", "run") else []
        arguments += [f"--patience={patience}"] if is_scaled else []
        result = follow(prefix, arguments, place, link, work / "log") | {"dataset_bytes": size}
        if place.daemon:
            result |= {"cpu_seconds": place.cpu_seconds(), "resident_bytes": place.resident_bytes()}
        if target == "run":
            said = (work / "log").read_text()
            result["verdict"] = verdicts.lines(said)
            truth = measured(scenario, result, local)
            result["disagreements"] = verdicts.disagreements(said, truth)
        return result


def measured(scenario: Scenario, run: Run, local: list[Run] | None) -> verdicts.Measured:
    epochs = run["epochs"]
    lost = (
        sum(epoch["seconds"] - chart.seconds(local, at) for at, epoch in enumerate(epochs)) if local else None
    )
    known = verdicts.Measured(run["seconds"], run["nas_bytes"], len(epochs), lost_seconds=lost)
    samples = sum(epoch["samples"] for epoch in epochs)
    if not samples:
        # Ultralytics' loader tells nothing of its reads, and scans the labels first.
        return replace(known, epochs=len(epochs) + 1)
    return replace(
        known,
        files=samples if scenario.unit == "files" else None,
        records=samples if scenario.unit == "records" else None,
        hit_share=1 - sum(epoch["stalled"] * epoch["samples"] for epoch in epochs) / samples,
        read_seconds=sum(epoch["read_seconds"] for epoch in epochs),
    )


def goals(scenario: Scenario, runs: dict[str, list[Run]]) -> list[Goal]:
    def seconds(target: str, at: int) -> float | None:
        return (
            chart.seconds(runs[target], at)
            if target in runs and at < len(runs[target][0]["epochs"])
            else None
        )

    found = [
        Goal(
            f"share of local speed in epoch {at + 1}", ratio(seconds("local", at), seconds("run", at)), least
        )
        for at, least in enumerate(scenario.goals)
    ]
    wrong = sum(len(run["disagreements"]) for run in runs["run"]) if "run" in runs else None
    return [*found, Goal("disagreements of the verdict", wrong, at_most=0)]


def show(target: str, runs: list[Run], local: list[Run] | None) -> None:
    if "scaled" in runs[0]["epochs"][0]:
        print(
            f"{TITLES[target]:12} epoch 1 {chart.seconds(runs, 0):6.1f} s, scaled from its start", flush=True
        )
        return
    print(f"{TITLES[target]:12} setup   {statistics.median(run['setup_seconds'] for run in runs):6.1f} s")
    for at in range(len(runs[0]["epochs"])):
        times = [run["epochs"][at]["seconds"] for run in runs]
        seconds = statistics.median_low(times)
        epoch = runs[times.index(seconds)]["epochs"][at]
        parts = [f"{'':12} epoch {at + 1} {seconds:6.1f} s"]
        if len(runs) > 1:
            parts.append(f"({min(times):.1f} to {max(times):.1f})")
        if local:
            parts.append(f"{chart.seconds(local, at) / seconds:.2f} of local speed")
        parts.append(f"busy {epoch['busy']:4.0%}")
        if epoch["stalled"] is not None:
            parts.append(f"stalled {epoch['stalled']:6.1%}")
        print(*parts, f"NAS read {epoch['nas_bytes'] / runs[0]['dataset_bytes']:.2f} x dataset", sep="  ")
    remarks = [stream["sentence"] for stream in runs[-1].get("streams", [])] + runs[-1].get("verdict", [])
    remarks += [f"DISAGREES on {wrong}" for run in runs for wrong in run.get("disagreements", [])]
    for remark in remarks:
        print(f"{'':12} {remark}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser("bench/race", description=__doc__)
    parser.add_argument("scenario", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: seeded)")
    parser.add_argument(
        "--targets",
        type=partial(parse_targets, known=TARGETS),
        default=USUAL_TARGETS,
        help=f"of {','.join(TARGETS)} (default: {','.join(USUAL_TARGETS)})",
    )
    parser.add_argument("--epochs", type=int, choices=range(1, 101), default=2, metavar="N")
    parser.add_argument("--repeats", type=int, choices=range(1, 101), default=1, metavar="N")
    parser.add_argument("--quick", action="store_true", help="a tenth of the samples")
    parser.add_argument(
        "--patience", type=float, metavar="SECONDS", help="time the bare NAS and rclone for only so long"
    )
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--svg", type=Path, help="draw the results here")
    parser.add_argument("--from-json", type=Path, help="start from these results; run only what is named")
    args = parser.parse_args()
    if unknown := set(args.scenario) - set(SCENARIOS):
        parser.error(f"no scenario {unknown.pop()!r}; choose from {', '.join(SCENARIOS)}")

    results: dict[str, Any] = (
        json.loads(args.from_json.read_text()) if args.from_json else {"version": 1, "scenarios": {}}
    )
    failed = []
    for name in args.scenario or ([] if args.from_json else ["seeded"]):
        scenario = SCENARIOS[name]
        scenario = replace(scenario, samples=scenario.samples // 10) if args.quick else scenario
        terms = (
            f"{scenario.samples:,} {scenario.unit}, NAS {scenario.round_trip_ms:g} ms away, "
            f"cache {scenario.cache_share:.0%} of the dataset"
        )
        print(f"== {scenario.title}: {terms}", flush=True)
        results["machine"] = machine()
        if results["scenarios"].get(name, {}).get("terms") != terms:
            results["scenarios"][name] = {"title": scenario.title, "terms": terms, "runs": {}}
        result = results["scenarios"][name]
        runs, result["unfinished"] = result["runs"], list(args.targets)
        for target in args.targets:
            once = partial(run, name, scenario, target, args.epochs, args.patience)
            try:
                runs[target] = [once(local_runs(runs, args.epochs)) for _ in range(args.repeats)]
            except RuntimeError:
                traceback.print_exc()
                failed.append(f"{name} on {TITLES[target]}")
                continue
            show(target, runs[target], local_runs(runs, args.epochs))
            result["unfinished"].remove(target)
            result["goals"] = [goal.as_json() for goal in goals(scenario, runs)]
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
        for goal in goals(scenario, runs):
            print(f"   {goal}")
    if args.svg:
        args.svg.write_text(chart.draw(results["scenarios"].values()))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
