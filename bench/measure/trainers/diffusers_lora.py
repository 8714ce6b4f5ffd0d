"""The data path of diffusers' `train_text_to_image_lora.py`, with its defaults: no seed and no workers."""

import sys
import time
from typing import Any

import torch
from accelerate import Accelerator
from datasets import load_dataset
from torchvision import transforms

STEP_SECONDS = 0.1

root, work = sys.argv[1:]
steps = [transforms.Resize(64), transforms.RandomCrop(64), transforms.ToTensor()]
augment = transforms.Compose([*steps, transforms.Normalize([0.5], [0.5])])


def preprocess(examples: Any) -> Any:
    examples["pixel_values"] = [augment(image.convert("RGB")) for image in examples["image"]]
    return examples


def collate(examples: Any) -> Any:
    return torch.stack([example["pixel_values"] for example in examples])


dataset = load_dataset("imagefolder", data_files={"train": f"{root}/**"}, cache_dir=work)["train"]
loader = torch.utils.data.DataLoader(dataset.with_transform(preprocess), 16, shuffle=True, collate_fn=collate)
loader = Accelerator(cpu=True).prepare(loader)
print("epoch 1")
for _ in loader:
    time.sleep(STEP_SECONDS)
print("done")
