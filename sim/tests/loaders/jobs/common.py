"""What the jobs share."""

import multiprocessing
import os
import socket
import time
from itertools import islice
from pathlib import Path

EPOCHS = 3
BATCH = 8
WORKERS = 4
STEP = 0.032

JOBS = {}


def job(layout, hide_pids=False):
    def register(run):
        JOBS[run.__name__] = (run, layout, hide_pids)
        return run

    return register


def read(path):
    return len(Path(path).read_bytes())


class Samples:
    """`load` of each item."""

    def __init__(self, items, load=read):
        self.items, self.load = items, load

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.load(self.items[index])


def image_folder(root, split="train", **options):
    from torchvision.datasets import ImageFolder

    return ImageFolder(root / split, **(options or {"loader": read}))


def loader(dataset, **options):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, BATCH, **{"num_workers": WORKERS, **options})


def consume(batches, step=STEP):
    for _ in batches:
        time.sleep(step)


def train(batches, step=STEP):
    for _ in range(EPOCHS):
        consume(batches, step)


def in_batches(items):
    items = iter(items)
    return iter(lambda: list(islice(items, BATCH)), [])


def seed_torch(seed):
    import torch

    return torch.manual_seed(seed)


def in_processes(*runs):
    processes = [multiprocessing.get_context("fork").Process(target=run) for run in runs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert all(process.exitcode == 0 for process in processes)


def as_two_ranks(run):
    """As torchrun starts them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def rank(number):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        run()

    in_processes(lambda: rank(0), lambda: rank(1))
