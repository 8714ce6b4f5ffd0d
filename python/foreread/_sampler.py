"""The wrapper around a sampler.

To learn an epoch's order without changing it, the wrapper runs the sampler through once, puts the sampler
and the random generators back as they were, and lets the loader drive it as if nothing had happened. A
sampler that cannot be put back, or that then gives another order, is served from the first run.
"""

from __future__ import annotations

import copy
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, SupportsIndex, TypeVar, cast

from ._checkpoint import Checkpoint
from ._dataset import Path, files_of
from ._scout.channel import Ending
from ._sidecar import Sidecar
from ._stream import Stream

T = TypeVar("T")

# A sampler with no end, or with no length, is announced this many indices at a time.
WINDOW = 1 << 16
# No more of an epoch is announced at once, whatever length the sampler claims.
MAX_ITEMS = 1 << 24


def hinted(
    sampler: Iterable[T],
    dataset: object = None,
    *,
    path: Path | None = None,
    files: Sequence[Path] | None = None,
) -> Hinted[T]:
    """Wraps a sampler or a batch sampler, so that foreread hears of each epoch's order before it starts.

    `dataset` is what the indices refer to. Its files are evident for `ImageFolder` and its like, and for a
    `Subset` or `ConcatDataset` of those. For any other, give `files`, the path for each index; or give
    `path`, any path in the mount, and foreread works the list out from the opens.
    """
    if isinstance(dataset, (str, bytes, os.PathLike)):
        dataset, path = None, dataset
    paths = [os.fsencode(file) for file in files] if files is not None else files_of(dataset)
    if path is None:
        path = paths[0] if paths else getattr(dataset, "root", None)
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise ValueError("foreread cannot tell where this dataset is: pass files=[...] or path='/the/mount'")
    length = len(paths) if paths else len(dataset) if isinstance(dataset, Sized) else None
    return Hinted(sampler, Sidecar(os.fsencode(path), paths, length))


class Hinted(Generic[T]):
    """Made by `hinted`. Attributes, such as `set_epoch`, are the sampler's own."""

    _wrapped: Iterable[T]
    _sidecar: Sidecar
    # The scout leaves such a sampler's loader alone.
    _gives_foreread_hints = True

    def __init__(self, sampler: Iterable[T], sidecar: Sidecar) -> None:
        vars(self).update(_wrapped=sampler, _sidecar=sidecar)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` sees the sampler's class too: Lightning shards all but a `DistributedSampler`."""
        return type(self._wrapped) if hasattr(self._wrapped, "__dict__") else type(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return type(self), (self._wrapped, self._sidecar)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask for these before the instance has its attributes.
        if name.startswith("__") or name == "_wrapped":
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)

    def __len__(self) -> int:
        return len(cast(Sized, self._wrapped))

    def __iter__(self) -> Iterator[T]:
        # Not a generator: a loader draws its workers' seed between `iter` and the first `next`, and the
        # sampler's draws must stay on their side of that one.
        before_iter = Checkpoint(self._wrapped)
        return self._epoch(iter(self._wrapped), before_iter)

    def _epoch(self, items: Iterator[T], before_iter: Checkpoint) -> Iterator[T]:
        stream, ending = self._sidecar.open_stream(), Ending.ABANDONED
        items = self._announced(items, before_iter, stream)
        del before_iter
        try:
            for item in items:
                if stream:
                    stream.drew(len(_indices([item]) or ()))
                yield item
            ending = Ending.COMPLETE
        finally:
            if stream:
                stream.close(ending)

    def _announced(self, items: Iterator[T], before_iter: Checkpoint, stream: Stream | None) -> Iterator[T]:
        before_next = Checkpoint(self._wrapped)
        order = self._announce(items, min(operator.length_hint(self._wrapped), MAX_ITEMS), stream)
        if order and before_iter.is_whole and before_next.is_whole:
            after = Checkpoint(self._wrapped)
            before_iter.restore()
            again = iter(self._wrapped)
            before_next.restore()
            first = list(itertools.islice(again, 1))
            if _indices(first) == _indices(order[:1]):
                items, rest = again, len(order) - 1
                del order, after, before_iter, before_next
                yield from first
                yield from itertools.islice(items, rest)
            else:
                after.restore()
                yield from order
        else:
            yield from order
        while order := self._announce(items, 0, stream):
            yield from order

    def _announce(self, items: Iterator[T], count: int, stream: Stream | None) -> list[T]:
        """Takes `count` items, or a window of them for 0, and tells the sidecar."""
        order: list[T] = []
        indices: list[int] = []
        usable = True
        for item in items:
            # A batch sampler may fill one list again and again.
            order.append(copy.copy(item) if type(item) is list else item)
            found = _indices([item])
            usable &= found is not None
            indices += found or []
            if len(order) == count or (not count and max(len(order), len(indices)) >= WINDOW):
                break
        if not usable:
            self._sidecar.warn("the sampler yields keys that are not indices")
        elif indices:
            self._sidecar.send(indices, stream)
        return order


def _indices(items: Iterable[Any]) -> list[int] | None:
    """Flattens indices and batches of them. `None` if they are anything else."""
    indices: list[int] = []
    try:
        for item in items:
            item = item.tolist() if hasattr(item, "tolist") else item
            indices += map(operator.index, item if isinstance(item, (list, tuple, range)) else [item])
    except TypeError:
        return None
    return indices
