"""Hugging Face, Lightning, mmengine, timm and WebDataset."""

import time
from glob import glob
from itertools import islice
from pathlib import Path

from . import data
from .common import (
    BATCH,
    EPOCHS,
    STEP,
    WORKERS,
    Samples,
    as_two_ranks,
    consume,
    image_folder,
    job,
    loader,
    read,
    train,
)


def trainer(root, **options):
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, size):
            time.sleep(STEP)
            return {"loss": self.weight.sum()}

    dataset = Samples(sorted(glob(f"{root}/images/*.jpg")), lambda path: {"size": read(path)})
    shape = {"per_device_train_batch_size": BATCH, "dataloader_num_workers": WORKERS}
    arguments = TrainingArguments("out", num_train_epochs=EPOCHS, use_cpu=True, **shape, **options)
    return Trainer(Model(1, 1), arguments, train_dataset=dataset)


@job(data.flat)
def transformers_trainer(root):
    trainer(root).train()


@job(data.flat)
def transformers_resumed(root):
    # The first part of the run is on another node, unseen by the mount.
    data.flat(elsewhere := Path("elsewhere"))
    trainer(elsewhere, max_steps=200, save_steps=200).train()
    trainer(root).train(resume_from_checkpoint="out/checkpoint-200")


def accelerated(root, **options):
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    accelerator = Accelerator(cpu=True)
    set_seed(42)
    batches = accelerator.prepare(loader(image_folder(root), shuffle=True, **options))
    for _ in range(EPOCHS):
        consume((accelerator.wait_for_everyone() for _ in batches), STEP * accelerator.num_processes)


@job(data.classes)
def accelerate(root):
    accelerated(root)


@job(data.classes)
def accelerate_two_ranks(root):
    as_two_ranks(lambda: accelerated(root, num_workers=2))


@job(data.classes)
def datasets_shuffle(root):
    from datasets import load_dataset

    dataset = load_dataset("imagefolder", data_dir=str(root / "train"), split="train", drop_labels=True)
    train(loader(dataset.shuffle(seed=42), collate_fn=len))


def lit(root, workers, **options):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(100, 10)

        def training_step(self, batch):
            time.sleep(STEP * self.trainer.world_size)
            return sum(parameter.sum() for parameter in self.parameters())

        def validation_step(self, batch):
            time.sleep(STEP)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.seed_everything(1337)
    training = loader(image_folder(root), shuffle=True, num_workers=workers)
    validation = loader(image_folder(root, "val"), num_workers=workers)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", **quiet, **options).fit(
        Model(), training, validation
    )


@job(data.classes)
def lightning(root):
    lit(root, WORKERS)


@job(data.classes)
def lightning_ddp(root):
    as_two_ranks(lambda: lit(root, 2, devices=2, strategy="ddp"))


def mmengine_loader(root, sampler):
    from mmengine.runner import Runner

    settings = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": True}
    settings |= {"dataset": image_folder(root), "sampler": {"type": sampler, "shuffle": True}}
    return Runner.build_dataloader(settings, seed=2024)


@job(data.classes)
def mmengine(root):
    batches = mmengine_loader(root, "DefaultSampler")
    for epoch in range(EPOCHS):
        batches.sampler.set_epoch(epoch)
        consume(batches)


@job(data.classes)
def mmengine_infinite(root):
    consume(islice(mmengine_loader(root, "InfiniteSampler"), EPOCHS * data.FILES // BATCH))


@job(data.classes)
def timm(root):
    from timm.data import create_dataset, create_loader
    from timm.utils import random_seed

    random_seed(42)
    dataset = create_dataset("", str(root), split="train")
    train(create_loader(dataset, 8, BATCH, is_training=True, num_workers=WORKERS, use_prefetcher=False))


@job(data.shards)
def webdataset(root):
    from webdataset import WebDataset

    dataset = WebDataset(sorted(glob(f"{root}/*.tar")), shardshuffle=100, seed=42)
    train(loader(dataset, num_workers=2, collate_fn=len))
