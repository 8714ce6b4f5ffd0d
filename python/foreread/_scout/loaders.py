"""All that the scout knows of PyTorch: where a DataLoader draws its indices, and what it does with them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .epoch import Epoch
from .keys import load, takes_whole_batch
from .threads import use_one_thread
from .workers import Watcher

T = TypeVar("T")

# Samplers nest no deeper than this.
MAX_WRAPPERS = 4

_watchers: weakref.WeakKeyDictionary[Any, Watcher | None] = weakref.WeakKeyDictionary()


def attach(dataloader: Any) -> None:
    _attach_to_draws(dataloader)
    fetchers = dataloader._utils.fetch
    _attach_to_fetches(fetchers._MapDatasetFetcher, is_iterable=False)
    _attach_to_fetches(fetchers._IterableDatasetFetcher, is_iterable=True)


def _attach_to_draws(dataloader: Any) -> None:
    """Every kind of DataLoader draws each batch's indices with this one method, in the job's own process."""
    base = dataloader._BaseDataLoaderIter
    draw = base._next_index

    @functools.wraps(draw)
    def _next_index(self: Any) -> Any:
        try:
            batch = draw(self)
        except StopIteration:
            with contextlib.suppress(Exception):
                self._foreread_epoch.drew_past_end()
            raise
        _quietly(_observe, self, batch)
        return batch

    base._next_index = _next_index


def _attach_to_fetches(fetcher_type: Any, is_iterable: bool) -> None:
    """A fetcher turns indices into a batch, in a worker if the loader has any."""
    unwatched = fetcher_type.fetch

    def before(fetcher: Any, batch: Any) -> Watcher | None:
        if fetcher not in _watchers:
            in_worker = sys.modules["torch.utils.data"].get_worker_info() is not None
            may_need_shadow = not _walks_a_sampler(fetcher.dataset) if is_iterable else in_worker
            _watchers[fetcher] = Watcher(unwatched, is_iterable) if may_need_shadow else None
        if watcher := _watchers[fetcher]:
            watcher.before_fetch(fetcher, batch)
        return watcher

    @functools.wraps(unwatched)
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        keys = possibly_batched_index
        if not (watcher := _quietly(before, self, keys)):
            return unwatched(self, keys)
        if not is_iterable and _quietly(_loads_one_by_one, self, keys):
            keys = _watched_keys(watcher, self, keys)
        batch = unwatched(self, keys)
        _quietly(watcher.after_fetch)
        return batch

    fetcher_type.fetch = fetch


def _loads_one_by_one(fetcher: Any, batch: Any) -> bool:
    """PyTorch then goes through a batch's indices itself, so no code of the job's is given their list."""
    return type(batch) is list and not takes_whole_batch(fetcher.dataset, fetcher.auto_collation)


def _watched_keys(watcher: Watcher, fetcher: Any, batch: list[Any]) -> Iterator[Any]:
    for loaded, key in enumerate(batch):
        if loaded:
            _quietly(watcher.between_samples, fetcher, batch, loaded)
        yield key


def _quietly(work: Callable[..., T], *arguments: Any) -> T | None:
    """No failure of the scout's reaches the job."""
    try:
        return work(*arguments)
    except Exception as error:
        if _is_from_signal_handler(error):
            raise
        return None


def _walks_a_sampler(iterable: Any) -> bool:
    """As in detectron2, which walks a sampler over a map-style dataset. That needs no decoding to foresee."""
    parts = vars(iterable)
    inner = parts.get("dataset")
    is_map = hasattr(type(inner), "__getitem__") and not isinstance(
        inner, sys.modules["torch.utils.data"].IterableDataset
    )
    return is_map and hasattr(type(parts.get("sampler")), "__iter__")


def _is_from_signal_handler(error: Exception) -> bool:
    """A handler is the job's own code, and is known by being given the frame that it interrupted."""
    interrupted, entry = None, error.__traceback__
    while entry:
        values: list[Any] = list(entry.tb_frame.f_locals.values()) if interrupted else []
        for value in values:
            if any(item is interrupted for item in (value if type(value) is tuple else (value,))):
                return True
        interrupted, entry = entry.tb_frame, entry.tb_next
    return False


def _observe(iterator: Any, batch: Any) -> None:
    epoch = getattr(iterator, "_foreread_epoch", None)
    if epoch is None or epoch.draws is not iterator._sampler_iter:
        if epoch:
            epoch.close()
        epoch = iterator._foreread_epoch = Epoch(iterator._sampler_iter, id(iterator._dataset))
        epoch.is_wanted = Loader(iterator).can_be_scouted()
    epoch.drew(batch, functools.partial(Loader, iterator))


class Loader:
    """A DataLoader's iterator. Only `can_be_scouted` is ever called in the job."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self._data: Any = sys.modules["torch.utils.data"]
        self._dataset = iterator._dataset
        self._is_iterable = isinstance(self._dataset, self._data.IterableDataset)
        self._splits_keys = True
        self.workers: int = iterator._num_workers
        self.base_seed: int = iterator._base_seed
        self.batches_in_hand: int = max(1, iterator._num_workers * getattr(iterator, "_prefetch_factor", 0))

    def can_be_scouted(self) -> bool:
        if self._is_iterable:
            return _walks_a_sampler(self._dataset)
        samplers = [self._iterator._index_sampler]
        for _ in range(MAX_WRAPPERS):
            parts = getattr(samplers[-1], "__dict__", {})
            samplers.append(parts.get("sampler", parts.get("batch_sampler")))
        # `foreread.hinted` speaks for its own loader.
        return not any(hasattr(type(sampler), "_gives_foreread_hints") for sampler in samplers)

    def become_worker(self) -> None:
        """Gives the dataset what it would find in a worker."""
        use_one_thread()
        iterator = self._iterator
        if self._is_iterable:
            self._dataset = self._dataset.dataset
        if iterator._num_workers:
            worker = self._data._utils.worker
            worker._worker_info = worker.WorkerInfo(
                id=0, num_workers=iterator._num_workers, seed=iterator._base_seed, dataset=iterator._dataset
            )

    def start_worker(self) -> None:
        if start := getattr(self._iterator, "_worker_init_fn", None):
            start(0)

    def draws(self, first: Any, number: int) -> Iterator[tuple[Any, Any]]:
        """From batch `number` on, which is `first`: what the job draws, and the indices that stands for."""
        draws = itertools.chain([first], self._iterator._sampler_iter)
        if not self._is_iterable:
            return ((draw, draw) for draw in draws)
        size = len(first) if self._iterator._auto_collation else 1
        keys = itertools.islice(self._iterator._dataset.sampler, number * size, None)
        return zip(draws, iter(lambda: list(itertools.islice(keys, size)), []))

    def keys(self, batch: Any) -> list[Any]:
        """One for each call of the dataset. An index that is itself a list of them is taken apart."""
        if self._iterator._auto_collation or self._is_iterable:
            return list(batch)
        if self.splits(batch):
            return [batch[i : i + 1] for i in range(len(batch))]
        return [batch]

    def splits(self, batch: Any) -> bool:
        if self._iterator._auto_collation or self._is_iterable or not self._splits_keys:
            return False
        return (isinstance(batch, list) or getattr(batch, "ndim", 0) == 1) and len(batch) > 0

    def keep_keys_whole(self) -> None:
        self._splits_keys = False

    def fetch(self, key: Any) -> Any:
        return load(self._dataset, self._iterator._auto_collation, key)

    def collate(self, samples: Any) -> None:
        self._iterator._collate_fn(samples)

    def keys_in_an_epoch(self, batch_size: float) -> int:
        if not self._is_iterable:
            with contextlib.suppress(Exception):
                return round(len(self._iterator._index_sampler) * batch_size)
        with contextlib.suppress(Exception):
            return len(self._dataset)
        return 0
