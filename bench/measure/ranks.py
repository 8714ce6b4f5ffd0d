"""A data-parallel job: a process for each rank, each with its own root, kept in step by an all-reduce."""

import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.datasets import ImageFolder

from . import jobs
from .sites import Site, scratch

WORKERS = 2
BATCH_SIZE = 16
# Slow enough that the ranks, their mounts, the NAS and Valkey together leave two cores some room.
STEP_MS = 128
JOB_SECONDS = 300

OnStep = Callable[[int, int], None]


@dataclass
class Epoch:
    seconds: float
    samples: int
    """Read and verified, by all ranks."""
    nas_bytes: int
    nas_calls: int
    """The first epoch's include the listings."""
    cpu: float
    """The share of the machine's cores in use."""
    step_ends: list[float]
    """In seconds from the epoch's start."""


def _rank(rank: int, roots: Sequence[Path], nas: Site, epoch_count: int, on_step: OnStep, work: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{work}/rendezvous", timedelta(seconds=JOB_SECONDS), world_size=len(roots), rank=rank
    )
    # Only one process may talk to the NAS's console.
    counters = nas.counters if rank == 0 else Site(nas.root).counters
    before = counters()
    dist.barrier()
    dataset = ImageFolder(roots[rank], loader=jobs.read)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS, collate_fn=len)
    dist.barrier()
    epochs = []
    for epoch in range(epoch_count):
        sampler.set_epoch(epoch)
        psutil.cpu_percent()
        start, samples, step_ends = time.perf_counter(), 0, []
        for step, count in enumerate(loader):
            time.sleep(STEP_MS / 1000)
            total = torch.tensor(count)
            dist.all_reduce(total)
            samples += int(total)
            step_ends.append(time.perf_counter() - start)
            if rank == 0:
                on_step(epoch, step)
        seconds, cpu, after = time.perf_counter() - start, psutil.cpu_percent() / 100, counters()
        nas_bytes, nas_calls = (after[name] - before[name] for name in ("bytes_read", "operations"))
        epochs.append(Epoch(seconds, samples, nas_bytes, nas_calls, cpu, step_ends))
        before = after
    if rank == 0:
        (work / "epochs").write_text(json.dumps([asdict(epoch) for epoch in epochs]))
    dist.destroy_process_group()


def train(roots: Sequence[Path], nas: Site, epoch_count: int, on_step: OnStep) -> list[Epoch]:
    """The first rank calls `on_step` with each epoch and step that ends. Any rank's error is raised here."""
    with scratch() as work:
        ranks = torch.multiprocessing.start_processes(
            _rank, (roots, nas, epoch_count, on_step, work), len(roots), join=False, start_method="fork"
        )
        try:
            deadline = time.monotonic() + JOB_SECONDS
            while not ranks.join(1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the job took over {JOB_SECONDS} s")
        finally:
            for process in ranks.processes:
                process.kill()
        return [Epoch(**epoch) for epoch in json.loads((work / "epochs").read_text())]
