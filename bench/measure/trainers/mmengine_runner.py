"""mmengine's `Runner`, with its `DefaultSampler` and its default seed, which is random."""

import json
import os
import sys
import time
from typing import Any

import cv2
import numpy
import torch
from mmengine import fileio
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

STEP_SECONDS = 0.032

root, work = sys.argv[1:]


def load_image(sample: dict[str, Any]) -> Any:
    """As mmcv's `LoadImageFromFile`."""
    return cv2.imdecode(numpy.frombuffer(fileio.get(sample["img_path"]), numpy.uint8), cv2.IMREAD_COLOR)


class Sleeper(BaseModel):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, *_: Any, mode: str) -> Any:
        time.sleep(STEP_SECONDS)
        return {"loss": self.weight * 0}


rows = [{"img_path": f"{folder}/{name}"} for folder, _, names in os.walk(root) for name in names]
with open(f"{work}/train.json", "w") as annotations:
    json.dump({"metainfo": {}, "data_list": rows}, annotations)
loader = {
    "dataset": BaseDataset(f"{work}/train.json", pipeline=[load_image]),
    "sampler": {"type": "DefaultSampler", "shuffle": True},
    "batch_size": 16,
    "num_workers": 2,
    "persistent_workers": True,
}
runner = Runner(
    Sleeper(),
    work,
    train_dataloader=loader,
    train_cfg={"by_epoch": True, "max_epochs": 1},
    optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
    default_hooks={"checkpoint": None},
)


class Marks(Hook):  # type: ignore[misc]
    def before_train_epoch(self, runner: Any) -> None:
        print("epoch 1")

    def after_train_epoch(self, runner: Any) -> None:
        print("done")


runner.register_hook(Marks())
runner.train()
