"""Training jobs as their authors write them. The accelerator's step is slept, as in MLPerf Storage."""

import csv
import itertools
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler
from torchvision.datasets import ImageFolder
from torchvision.models import resnet18

import foreread

from . import data
from .sites import Site

# Each batch is the seconds that each of its samples took to read, where the loader tells.
Loader = Iterable[list[float]]

# These workers wait for reads, so there may be more of them than cores.
warnings.filterwarnings("ignore", "This DataLoader will create")


def read(path: str) -> float:
    start = time.perf_counter()
    with open(path, "rb") as file:
        content = file.read()
    waited = time.perf_counter() - start
    data.verify(path, content)
    return waited


def _waits(samples: list[tuple[float, int]]) -> list[float]:
    return [waited for waited, _ in samples]


def _batches(dataset: object, size: int = 32, workers: int = 4, **order: object) -> Loader:
    loader: Loader = DataLoader(dataset, size, num_workers=workers, collate_fn=_waits, **order)
    return loader


def seeded(root: Path) -> Loader:
    torch.manual_seed(42)
    resnet18()  # Its weights come from the generator that also seeds each epoch.
    return _batches(ImageFolder(root, loader=read), shuffle=True)


def unseeded(root: Path) -> Loader:
    torch.seed()
    return _batches(ImageFolder(root, loader=read), shuffle=True)


def with_generator(root: Path) -> Loader:
    return _batches(ImageFolder(root, loader=read), shuffle=True, generator=torch.Generator().manual_seed(7))


def cut_short(loader: Any, go_on: Callable[[], bool]) -> Loader:
    """Stops asking for batches. Leaving the loop would not count those that the workers had read ahead."""
    batches = iter(loader.batch_sampler)
    first = list(itertools.islice(batches, loader.num_workers))
    rest = itertools.takewhile(lambda _: go_on(), batches)
    return _batches(loader.dataset, 1, loader.num_workers, batch_sampler=itertools.chain(first, rest))


def weighted(root: Path, hint: bool = False) -> Loader:
    torch.seed()
    dataset = ImageFolder(root, loader=read)
    sampler = WeightedRandomSampler([1 + label % 3 for label in dataset.targets], len(dataset))
    return _batches(dataset, sampler=foreread.hinted(sampler, dataset) if hint else sampler)


def sampled(dataset: Any, samples: int, batch_size: int) -> Loader:
    torch.seed()
    sampler = RandomSampler(dataset, num_samples=samples)
    return _batches(dataset, batch_size, sampler=sampler, persistent_workers=True)


class Captioned:
    def __init__(self, root: Path) -> None:
        with open(root / "metadata.csv", newline="") as file:
            self.paths = [f"{root}/{row['file_name']}" for row in csv.DictReader(file)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[float, int]:
        return read(self.paths[index]), 0


def captioned(root: Path) -> Loader:
    torch.seed()
    return _batches(Captioned(root), 4, 0, shuffle=True)


def yolo_dataset(root: Path) -> Any:
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    described = {"names": {0: "thing"}, "nc": 1, "channels": 3}
    return build_yolo_dataset(get_cfg(overrides={"imgsz": 64}), f"{root}/images/train", 16, described)


def yolo(root: Path) -> Loader:
    from ultralytics.data import build_dataloader

    torch.manual_seed(0)  # As its trainer does.
    (root / "labels/train.cache").unlink(missing_ok=True)
    loader: Loader = build_dataloader(yolo_dataset(root), 16, workers=2, shuffle=True)
    return loader


def scaled_epoch(loader: Any, step_ms: float, patience: float) -> float:
    """The seconds of an epoch, from its pace in the first few. Each worker gives a batch in a round."""
    workers, start = max(1, loader.num_workers), time.perf_counter()
    ends: list[float] = []
    for _ in loader:
        time.sleep(step_ms / 1000)
        ends.append(time.perf_counter() - start)
        # The first round includes the workers' start.
        if len(ends) % workers == 0 and (timed := ends[-1] - ends[workers - 1]) > patience:
            return ends[-1] + timed / (len(ends) - workers) * (len(loader) - len(ends))
    return ends[-1]


@dataclass
class Epoch:
    seconds: float
    samples: int
    busy: float
    """The share of the time that the accelerator works."""
    stalled: float | None
    """The share of samples that waited for a round trip or more."""
    read_seconds: float
    """The time that a worker spent in reading, on average."""
    nas_bytes: int
    cache_written_bytes: int


def run_epoch(loader: Loader, place: Site, step_ms: float, round_trip_ms: float) -> Epoch:
    served, written = place.counters()["bytes_read"], place.written_bytes()
    waits: list[float] = []
    steps, start = 0, time.perf_counter()
    for batch in loader:
        time.sleep(step_ms / 1000)
        steps += 1
        waits += batch if isinstance(batch, list) else []
    seconds = time.perf_counter() - start
    return Epoch(
        seconds=seconds,
        samples=len(waits),
        busy=steps * step_ms / 1000 / seconds,
        stalled=sum(wait * 1000 >= round_trip_ms for wait in waits) / len(waits) if waits else None,
        read_seconds=sum(waits) / max(1, getattr(loader, "num_workers", 0)),
        nas_bytes=place.counters()["bytes_read"] - served,
        cache_written_bytes=place.written_bytes() - written,
    )
