"""Ultralytics."""

import importlib.util
import os
import shutil
from pathlib import Path

from . import data
from .common import (
    BATCH,
    EPOCHS,
    STEP,
    as_two_ranks,
    consume,
    job,
    seed_torch,
    train,
)


def yolo_loader(root, rank=-1, **overrides):
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    seed_torch(0)  # as its trainer does
    about = {"names": {0: "a", 1: "b"}, "nc": 2, "channels": 3}
    settings = get_cfg(overrides={"imgsz": 64, **overrides})
    dataset = build_yolo_dataset(settings, str(root / "images/train"), BATCH, about)
    return build_dataloader(dataset, BATCH, workers=2, shuffle=True, rank=rank)


@job(data.yolo)
def ultralytics_train(root):
    from ultralytics import YOLO
    from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

    SETTINGS.update({name: False for name, value in SETTINGS.items() if value is True})
    # Without a font of this name it would download one.
    fonts = Path(importlib.util.find_spec("matplotlib").origin).with_name("mpl-data") / "fonts/ttf"
    shutil.copy(fonts / "DejaVuSans.ttf", USER_CONFIG_DIR / "Arial.ttf")
    Path("data.yaml").write_text(f"path: {root}\ntrain: images/train\nval: images/val\nnames: [a, b]\n")
    model = YOLO("yolov8n.yaml")
    # On a CPU it turns its workers off.
    model.add_callback("on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", 2))
    small = {"imgsz": 32, "batch": 16, "device": "cpu", "amp": False, "plots": False, "pretrained": False}
    model.train(data="data.yaml", epochs=EPOCHS, close_mosaic=1, project=os.path.abspath("runs"), **small)


@job(data.yolo)
def ultralytics_mixup(root):
    train(yolo_loader(root, mixup=0.15), 2 * STEP)


@job(data.yolo_with_bad_labels)
def ultralytics_bad_labels(root):
    train(yolo_loader(root), 2 * STEP)


@job(data.yolo)
def ultralytics_ddp(root):
    import ultralytics  # noqa: F401 (once for both)
    from torch import distributed
    from ultralytics.utils.torch_utils import torch_distributed_zero_first

    def run():
        distributed.init_process_group("gloo")
        with torch_distributed_zero_first(distributed.get_rank()):
            batches = yolo_loader(root, distributed.get_rank())
        for epoch in range(4):
            batches.sampler.set_epoch(epoch)
            consume((distributed.barrier() for _ in batches), 4 * STEP)

    as_two_ranks(run)
