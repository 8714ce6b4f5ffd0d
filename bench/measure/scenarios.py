"""The jobs of `bench/race`. As `python -m measure.scenarios`, it is one of them, and prints lines of JSON."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from . import data, jobs, records
from .sites import Site


@dataclass(frozen=True)
class Scenario:
    title: str
    loader: Callable[[Path, int], jobs.Loader]
    """It is given the dataset, and the number of its samples."""
    layout: Callable[[int], Path] = data.classes
    samples: int = 20_000
    step_ms: float = 32
    round_trip_ms: float = 5
    cache_share: float = 0.1
    goals: tuple[float, float] = (0.9, 0.95)
    """The least share of local speed, in the cold epoch and in the next."""
    unit: str = "files"
    flags: tuple[str, ...] = ()
    """For `foreread run`."""


def _files(loader: Callable[[Path], jobs.Loader]) -> Callable[[Path, int], jobs.Loader]:
    return lambda root, _: loader(root)


def _records(
    title: str,
    kind: type[records.Format],
    samples: int = 25_000,
    epoch_share: float = 0.4,
    batch_size: int = 32,
    step_ms: float = 32,
    goals: tuple[float, float] = (0.85, 0.92),
) -> Scenario:
    """An epoch reads a part of the records, so that the NAS's pages are not all in RAM by the next."""

    def loader(root: Path, count: int) -> jobs.Loader:
        return jobs.sampled(kind(root, count), round(count * epoch_share), batch_size)

    return Scenario(title, loader, kind.layout, samples, step_ms, goals=goals, unit="records")


SCENARIOS = {
    "seeded": Scenario("ImageFolder, shuffled, seed 42", _files(jobs.seeded)),
    "inferred": Scenario("ImageFolder, seed 42, no scout", _files(jobs.seeded), flags=("--no-scout",)),
    "unseeded": Scenario("ImageFolder, shuffled, no seed", _files(jobs.unseeded), cache_share=1.2),
    "yolo": Scenario("Ultralytics YOLO", _files(jobs.yolo), data.detection, 3000, 100, 15),
    "lora": Scenario(
        "Captioned images, no workers", _files(jobs.captioned), data.captioned, 150, 100, 95, 2, (0.7, 0.95)
    ),
    "weighted": Scenario("WeightedRandomSampler", _files(jobs.weighted)),
    "hinted": Scenario(
        "WeightedRandomSampler, with a hint and no scout",
        lambda root, _: jobs.weighted(root, hint=True),
        samples=10_000,
        flags=("--no-scout",),
    ),
    "tokens": _records("Tokens by numpy.memmap", records.Tokens, 250_000, epoch_share=0.04),
    "arrow": _records("Hugging Face datasets, Arrow", records.Arrow),
    "lmdb": _records("LMDB", records.Lmdb),
    "hdf5": _records("HDF5", records.Hdf5),
    "zip": _records("Zip", records.Zip),
    "video": _records("Video frames by PyAV", records.Frames, 50_000, 0.025, 8, 64, (0.8, 0.85)),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("root", type=Path)
    parser.add_argument("samples", type=int)
    parser.add_argument("epochs", type=int)
    parser.add_argument("--status", action="store_true", help="end with foreread's status")
    parser.add_argument("--patience", type=float, help="scale one epoch from so many seconds of it")
    args = parser.parse_args(arguments)
    scenario, place = SCENARIOS[args.scenario], Site(args.root)

    start = time.perf_counter()
    loader = scenario.loader(args.root, args.samples)
    print(json.dumps({"setup_seconds": time.perf_counter() - start}), flush=True)
    if args.patience:
        seconds = jobs.scaled_epoch(loader, scenario.step_ms, args.patience)
        print(json.dumps({"epoch": {"seconds": seconds, "scaled": True}}), flush=True)
        return
    for _ in range(args.epochs):
        epoch = jobs.run_epoch(loader, place, scenario.step_ms, scenario.round_trip_ms)
        print(json.dumps({"epoch": asdict(epoch)}), flush=True)
    if args.status:
        print(json.dumps({"streams": place.status()["streams"]}), flush=True)


if __name__ == "__main__":
    main()
