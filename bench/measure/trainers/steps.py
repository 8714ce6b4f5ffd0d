"""An accelerator that sleeps, and keeps a digest of the batches that it is given."""

import hashlib
import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch


class Accelerator:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._digest = hashlib.sha256()

    def step(self, batch: Any) -> None:
        end = time.perf_counter() + self._step_seconds
        self._absorb(batch)
        time.sleep(max(0, end - time.perf_counter()))

    def train(self, batches: Iterable[Any], steps: int | None = None) -> int:
        """Returns how many steps it took."""
        print("epoch 1")
        taken, iterator = 0, iter(batches)
        for batch in itertools.islice(iterator, steps):
            self.step(batch)
            taken += 1
        self.finish()
        return taken

    def finish(self) -> None:
        print("done")
        print("digest", self._digest.hexdigest()[:16])

    def _absorb(self, value: Any) -> None:
        if isinstance(value, Mapping):
            self._absorb(list(value.items()))
        elif isinstance(value, list | tuple):
            for item in value:
                self._absorb(item)
        elif isinstance(value, torch.Tensor):
            self._digest.update(value.numpy().tobytes())
        else:
            self._digest.update(value if isinstance(value, bytes) else repr(value).encode())
