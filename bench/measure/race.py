"""Runs real loaders from the local disk, the bare NAS, rclone and foreread, each starting cold."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from . import chart, data, jobs
from .sites import TARGETS, TITLES, Link, in_child, machine, parse_targets, site

Run = dict[str, Any]


@dataclass(frozen=True)
class Scenario:
    title: str
    loader: Callable[[Path], jobs.Loader]
    layout: Callable[[int], Path] = data.classes
    files: int = 20_000
    step_ms: float = 32
    round_trip_ms: float = 5
    cache_share: float = 0.1


SCENARIOS = {
    "seeded": Scenario("ImageFolder, shuffled, seed 42", jobs.seeded),
    "unseeded": Scenario("ImageFolder, shuffled, no seed", jobs.unseeded, cache_share=1.2),
    "yolo": Scenario("Ultralytics YOLO", jobs.yolo, data.detection, 3000, 100, 15),
    "lora": Scenario("Captioned images, no workers", jobs.captioned, data.captioned, 150, 100, 95, 2),
    "weighted": Scenario("WeightedRandomSampler", jobs.weighted),
    "hinted": Scenario("WeightedRandomSampler, hinted", jobs.weighted),
}


def run(name: str, scenario: Scenario, target: str, epochs: int) -> Run:
    dataset = scenario.layout(scenario.files)
    size = data.size(dataset)
    load = partial(jobs.weighted, hint=target == "foreread") if name == "hinted" else scenario.loader
    with site(target, dataset, size * scenario.cache_share, Link(scenario.round_trip_ms)) as place:

        def job(report: Callable[[Run], None]) -> None:
            start = time.perf_counter()
            loader = load(place.root)
            setup = time.perf_counter() - start
            ran = [
                jobs.run_epoch(loader, place, scenario.step_ms, scenario.round_trip_ms) for _ in range(epochs)
            ]
            report(
                {"dataset_bytes": size, "setup_seconds": setup, "epochs": [asdict(epoch) for epoch in ran]}
            )

        result = in_child(job) | {
            "cpu_seconds": place.cpu_seconds(),
            "resident_bytes": place.resident_bytes(),
        }
        if target == "foreread":
            result["streams"] = [stream["sentence"] for stream in place.status()["streams"]]
        return result


def show(target: str, runs: list[Run], local: list[Run] | None) -> None:
    print(f"{TITLES[target]:11} setup   {statistics.median(run['setup_seconds'] for run in runs):6.1f} s")
    for at in range(len(runs[0]["epochs"])):
        times = [run["epochs"][at]["seconds"] for run in runs]
        seconds = statistics.median_low(times)
        epoch = runs[times.index(seconds)]["epochs"][at]
        parts = [f"{'':11} epoch {at + 1} {seconds:6.1f} s"]
        if len(runs) > 1:
            parts.append(f"({min(times):.1f} to {max(times):.1f})")
        if local:
            parts.append(f"{chart.seconds(local, at) / seconds:.2f} of local speed")
        parts.append(f"busy {epoch['busy']:4.0%}")
        if epoch["stalled"] is not None:
            parts.append(f"stalled {epoch['stalled']:6.1%}")
        print(*parts, f"NAS read {epoch['nas_bytes'] / runs[0]['dataset_bytes']:.2f} x dataset", sep="  ")
    for sentence in runs[-1].get("streams", []):
        print(f"{'':11} {sentence}")


def main() -> None:
    parser = argparse.ArgumentParser("bench/race", description=__doc__)
    parser.add_argument("scenario", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: seeded)")
    parser.add_argument("--targets", type=parse_targets, default=TARGETS, help=f"of {','.join(TARGETS)}")
    parser.add_argument("--epochs", type=int, choices=range(1, 101), default=2, metavar="N")
    parser.add_argument("--repeats", type=int, choices=range(1, 101), default=1, metavar="N")
    parser.add_argument("--quick", action="store_true", help="a tenth of the files, as a smoke test")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--svg", type=Path, help="draw the results here")
    parser.add_argument("--from-json", type=Path, help="start from these results; run only what is named")
    args = parser.parse_args()
    if unknown := set(args.scenario) - set(SCENARIOS):
        parser.error(f"no scenario {unknown.pop()!r}; choose from {', '.join(SCENARIOS)}")

    results: dict[str, Any] = (
        json.loads(args.from_json.read_text()) if args.from_json else {"version": 1, "scenarios": {}}
    )
    for name in args.scenario or ([] if args.from_json else ["seeded"]):
        scenario = SCENARIOS[name]
        scenario = replace(scenario, files=scenario.files // 10) if args.quick else scenario
        terms = (
            f"{scenario.files:,} files, NAS {scenario.round_trip_ms:g} ms away, "
            f"cache {scenario.cache_share:.0%} of the dataset"
        )
        print(f"== {scenario.title}: {terms}", flush=True)
        results["machine"] = machine()
        if results["scenarios"].get(name, {}).get("terms") != terms:
            results["scenarios"][name] = {"title": scenario.title, "terms": terms, "runs": {}}
        runs = results["scenarios"][name]["runs"]
        for target in args.targets:
            runs[target] = [run(name, scenario, target, args.epochs) for _ in range(args.repeats)]
            local = runs.get("local")
            show(target, runs[target], local if local and len(local[0]["epochs"]) >= args.epochs else None)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    if args.svg:
        args.svg.write_text(chart.draw(results["scenarios"].values()))


if __name__ == "__main__":
    main()
