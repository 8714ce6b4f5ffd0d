"""How PyTorch asks a map-style dataset for the samples of a batch."""

from __future__ import annotations

from typing import Any


def takes_whole_batch(dataset: Any, auto_collation: bool) -> bool:
    """If so, the dataset is given a batch's indices in one call."""
    return not auto_collation or bool(getattr(dataset, "__getitems__", None))


def load(dataset: Any, auto_collation: bool, key: Any) -> Any:
    """What the collate function would be given for a batch of this key alone."""
    if not auto_collation:
        return dataset[key]
    return dataset.__getitems__([key]) if takes_whole_batch(dataset, auto_collation) else [dataset[key]]
