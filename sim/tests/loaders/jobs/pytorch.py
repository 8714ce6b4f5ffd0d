"""PyTorch's own samplers."""

import multiprocessing
import os
from itertools import islice

from . import data
from .common import (
    EPOCHS,
    STEP,
    Samples,
    consume,
    image_folder,
    in_processes,
    job,
    loader,
    read,
    seed_torch,
    train,
)


@job(data.classes)
def torch_shuffle(root):
    seed_torch(42)
    batches, validation = loader(image_folder(root), shuffle=True), loader(image_folder(root, "val"))
    for _ in range(EPOCHS):
        consume(batches)
        consume(validation)


@job(data.classes)
def torch_after_resnet(root):
    from torchvision.models import resnet18

    seed_torch(42)
    resnet18()
    train(loader(image_folder(root), shuffle=True, persistent_workers=True))


@job(data.classes)
def torch_no_workers(root):
    from torchvision import transforms

    seed_torch(1234)
    augment = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    train(loader(image_folder(root, transform=augment), shuffle=True, num_workers=0))


@job(data.classes)
def torch_generator(root):
    import torch

    train(loader(image_folder(root), shuffle=True, generator=torch.Generator().manual_seed(2718)))


@job(data.classes)
def torch_peek_and_cut(root):
    seed_torch(0)
    batches = loader(image_folder(root), shuffle=True)
    next(iter(batches))
    for _ in range(EPOCHS):
        consume(islice(batches, 90))


def distributed(root, ranks, world, epochs=range(EPOCHS), **options):
    from torch.utils.data import DistributedSampler

    in_step = multiprocessing.Barrier(len(ranks))

    def run(rank):
        dataset = image_folder(root)
        sampler = DistributedSampler(dataset, world, rank, **options)
        batches = loader(dataset, sampler=sampler, num_workers=2)
        for epoch in epochs:
            sampler.set_epoch(epoch)
            consume((in_step.wait(60) for _ in batches), STEP * len(ranks))

    in_processes(*(lambda rank=rank: run(rank) for rank in ranks))


@job(data.classes)
def torch_distributed(root):
    distributed(root, (2, 3), 4)


@job(data.classes, hide_pids=True)
def torch_hidden_pids(root):
    distributed(root, (2, 3), 4)


@job(data.classes)
def torch_resumed(root):
    distributed(root, (0, 1), 2, range(57, 57 + EPOCHS), seed=3407)


@job(data.classes)
def torch_random_split(root):
    from torch.utils.data import random_split

    seed_torch(42)
    training, validation = random_split(image_folder(root), [0.8, 0.2])
    for _ in range(EPOCHS):
        consume(loader(training, shuffle=True))
        consume(loader(validation))


@job(data.classes)
def torch_replacement(root):
    from torch.utils.data import RandomSampler

    seed_torch(7)
    dataset = image_folder(root)
    train(loader(dataset, sampler=RandomSampler(dataset, replacement=True)))


@job(data.classes)
def torch_subset_sampler(root):
    from torch.utils.data import SubsetRandomSampler

    seed_torch(1)
    dataset = image_folder(root)
    train(loader(dataset, sampler=SubsetRandomSampler(range(len(dataset)))))


@job(data.classes)
def torch_weighted(root):
    from torch.utils.data import WeightedRandomSampler

    seed_torch(42)
    dataset = image_folder(root)
    weights = [1 / (1 + label) for label in dataset.targets]
    train(loader(dataset, sampler=WeightedRandomSampler(weights, len(dataset))))


@job(data.classes)
def torch_unseeded(root):
    train(loader(image_folder(root), shuffle=True))


@job(data.flat)
def torch_opencv_and_masks(root):
    import cv2

    def load(name):
        return cv2.imread(f"{root}/images/{name}").size, read(f"{root}/masks/{name[:-4]}.png")

    seed_torch(123)
    train(loader(Samples(os.listdir(root / "images"), load), shuffle=True))


@job(data.flat)
def torch_coco(root):
    from torchvision.datasets import CocoDetection

    seed_torch(0)
    dataset = CocoDetection(root / "images", root / "instances.json")
    train(loader(dataset, shuffle=True, collate_fn=len))


@job(data.classes)
def torch_two_jobs(root):
    import torchvision  # noqa: F401 (once for both)

    def run(seed):
        seed_torch(seed)
        train(loader(image_folder(root), shuffle=True, num_workers=2), 2 * STEP)

    in_processes(lambda: run(0), lambda: run(1))
