"""mosaicml-streaming's `StreamingDataset`, shuffled, in 2 workers. Each sample opens its shard."""

import sys

import torch
from streaming import StreamingDataset

from .steps import Accelerator

STEP_SECONDS, STEPS, BATCH_SIZE = 0.064, 160, 32
# It is scaled down with the dataset, to about four shards. The default would span all of them.
SHUFFLE_BLOCK = 600

dataset = StreamingDataset(
    local=sys.argv[1], batch_size=BATCH_SIZE, shuffle=True, shuffle_block_size=SHUFFLE_BLOCK
)
Accelerator(STEP_SECONDS).train(torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=2), STEPS)
