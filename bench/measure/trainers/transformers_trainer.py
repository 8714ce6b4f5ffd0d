"""transformers' `Trainer` on `load_from_disk`, with its defaults: seed 42, batches of 8 and no workers."""

import sys
from typing import Any

import torch
import transformers
from datasets import load_from_disk

from .steps import Accelerator

STEP_SECONDS, STEPS = 0.1, 100

root, work = sys.argv[1:]
accelerator = Accelerator(STEP_SECONDS)


class Sleeper(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> Any:
        accelerator.step([input_ids, attention_mask, labels])
        return {"loss": self.weight * 0}


class Marks(transformers.TrainerCallback):  # type: ignore[misc]
    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        print("epoch 1")

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        accelerator.finish()


def pad(rows: list[dict[str, list[int]]]) -> Any:
    columns = {name: [torch.tensor(row[name]) for row in rows] for name in rows[0]}
    return {
        name: torch.nn.utils.rnn.pad_sequence(column, batch_first=True) for name, column in columns.items()
    }


quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
arguments = transformers.TrainingArguments(work, max_steps=STEPS, use_cpu=True, **quiet)
transformers.Trainer(Sleeper(), arguments, pad, load_from_disk(root), callbacks=[Marks()]).train()
print("records", STEPS * arguments.train_batch_size)
