"""The loader of YOLOv5's `train.py`, at 64 pixels. For each sample, a worker draws three more images."""

import sys
from importlib.resources import files
from pathlib import Path

import yaml
from yolov5.utils.dataloaders import create_dataloader

from .steps import Accelerator

STEP_SECONDS, STEPS = 0.08, 140

# Its cache of labels goes by paths. With the same ones on each target, only the first run scans the images.
Path("dataset").symlink_to(sys.argv[1])
settings = yaml.safe_load((files("yolov5") / "data/hyps/hyp.scratch-low.yaml").read_text())
loader, _ = create_dataloader(
    "dataset/images/train", 64, 16, 32, hyp=settings, augment=True, workers=2, shuffle=True
)
Accelerator(STEP_SECONDS).train(loader, STEPS)
