"""Megatron's `GPTDataset` under the loader that Megatron-LM builds: in order, with 2 persistent workers.

The shuffle is inside the dataset. A sample of 4,096 tokens joins about five documents from all over the file.
"""

import sys

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.tokenizers import MegatronTokenizer

from ..writers import VOCABULARY
from .steps import Accelerator

STEP_SECONDS, STEPS, BATCH_SIZE = 0.04, 250, 8

root, work = sys.argv[1:]
config = GPTDatasetConfig(
    random_seed=1234,
    sequence_length=4096,
    blend=([f"{root}/text"], None),
    split="100,0,0",
    path_to_cache=work,
    tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=VOCABULARY),
    reset_position_ids=False,
    reset_attention_mask=False,
    eod_mask_loss=False,
    create_attention_mask=False,
)
dataset = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()[0]
loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=2, persistent_workers=True)
print("records", Accelerator(STEP_SECONDS).train(loader, STEPS) * BATCH_SIZE)
