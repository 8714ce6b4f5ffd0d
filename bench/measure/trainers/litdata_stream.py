"""litdata's `StreamingDataset` on a directory, shuffled, in 2 workers. It maps each chunk where it lies."""

import sys

from litdata import StreamingDataLoader, StreamingDataset

from .steps import Accelerator

STEP_SECONDS, STEPS = 0.05, 200

dataset = StreamingDataset(sys.argv[1], shuffle=True)
Accelerator(STEP_SECONDS).train(StreamingDataLoader(dataset, batch_size=32, num_workers=2), STEPS)
