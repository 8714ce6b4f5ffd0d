"""A job that checks every byte. It runs an epoch for each line of its input, and answers with a line."""

import random
import sys
import time
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision.datasets import ImageFolder

import foreread


def is_intact(path):
    text = Path(path).read_text()
    return text == random.Random(Path(path).name).randbytes(10_000).hex()


root, order = sys.argv[1:]
warnings.simplefilter("error", foreread.HintWarning)
dataset = ImageFolder(root, loader=is_intact)
if order == "hinted":
    weighted = WeightedRandomSampler([1 + label for label in dataset.targets], len(dataset))
    loader = DataLoader(dataset, 10, sampler=foreread.hinted(weighted, dataset), num_workers=2)
else:
    loader = DataLoader(dataset, 10, shuffle=True, generator=torch.Generator().manual_seed(7), num_workers=2)

for _ in sys.stdin:
    for intact, _ in loader:
        assert intact.all()
        time.sleep(0.02)
    print("done", flush=True)
