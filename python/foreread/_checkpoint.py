"""Saves a sampler's state and that of the generators it may draw from, to put them back in place.

Nothing is replaced by a copy, since the job may hold its own references to a sampler's parts.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

# A sampler only reads its dataset, which may be huge.
DATASET_NAMES = ("dataset", "data_source")
# A longer list holds indices or records, not a sampler's own mutable parts.
MAX_PARTS = 100_000
# Room for a batch sampler around a sampler around another, whose dictionary holds lists.
MAX_DEPTH = 8


class Checkpoint:
    def __init__(self, sampler: object) -> None:
        self.is_whole = True
        """False if the sampler keeps something that cannot be put back, such as a running generator."""
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._torch: Any = sys.modules.get("torch")
        self._numpy: Any = sys.modules.get("numpy")
        self._undo.append(partial(random.setstate, random.getstate()))
        if self._numpy:
            self._undo.append(partial(self._numpy.random.set_state, self._numpy.random.get_state()))
        if self._torch:
            self._save_generator(self._torch.default_generator)
            if self._torch.cuda.is_initialized():
                self._save_generator(self._torch.cuda.default_generators[self._torch.cuda.current_device()])
        self._save(sampler, MAX_DEPTH)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save_generator(self, value: Any) -> bool:
        numpy, torch = self._numpy, self._torch
        if isinstance(value, random.SystemRandom):
            return True
        if isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif (torch and isinstance(value, torch.Generator)) or (
            numpy and isinstance(value, numpy.random.RandomState)
        ):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif numpy and isinstance(value, numpy.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        else:
            return False
        return True

    def _save(self, value: Any, depth: int) -> None:
        if isinstance(value, (int, float, str, bytes)) or id(value) in self._seen or depth == 0:
            return
        self._seen.add(id(value))
        if self._save_generator(value):
            return
        parts: Iterable[object] = ()
        if isinstance(value, dict):
            self._undo.append(partial(_refill, value, value.update, dict(value)))
            if len(value) <= MAX_PARTS:
                parts = [part for key, part in value.items() if not _names_dataset(key)]
        elif isinstance(value, (list, deque, set)):
            fill = value.update if isinstance(value, set) else value.extend
            self._undo.append(partial(_refill, value, fill, list(value)))
            parts = value if len(value) <= MAX_PARTS else ()
        elif self._numpy and type(value) is self._numpy.ndarray:
            if value.flags.writeable:
                self._undo.append(partial(self._numpy.copyto, value, value.copy()))
        elif self._torch and isinstance(value, self._torch.Tensor):
            self._undo.append(partial(_refill_tensor, value.detach(), value.detach().clone()))
        elif isinstance(value, Iterable) and hasattr(value, "__dict__") and not isinstance(value, type):
            # Of other objects only samplers are entered: a model or a trainer is not the sampler's state.
            if depth == MAX_DEPTH or not hasattr(value, "__getitem__"):
                parts = [vars(value)]
                for shared in getattr(type(value).__iter__, "__globals__", {}), vars(type(value)):
                    for candidate in list(shared.values()):
                        self._save_generator(candidate)
        elif isinstance(value, Iterator) or (depth == MAX_DEPTH and not isinstance(value, (tuple, range))):
            self.is_whole = False
        for part in parts:
            self._save(part, depth - 1)


def _names_dataset(key: object) -> bool:
    return isinstance(key, str) and key in DATASET_NAMES


def _refill(container: Any, fill: Callable[[Any], None], saved: Any) -> None:
    container.clear()
    fill(saved)


def _refill_tensor(tensor: Any, saved: Any) -> None:
    # An expanded tensor cannot be written, and so cannot have changed.
    if tensor.is_contiguous() and not tensor.equal(saved):
        tensor.copy_(saved)
