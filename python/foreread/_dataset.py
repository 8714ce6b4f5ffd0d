"""Finds the file for each index, where a dataset makes that evident."""

from __future__ import annotations

import os
from collections.abc import Sequence, Sized
from typing import Any, Union

Path = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]

# torchvision's, Ultralytics', and the names that scripts commonly use.
LIST_NAMES = ("samples", "im_files", "paths", "files", "image_paths")


def files_of(dataset: Any) -> list[bytes] | None:
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):
        whole = files_of(dataset.dataset)
        return whole and [whole[index] for index in dataset.indices]
    if hasattr(dataset, "cumulative_sizes"):
        parts = [files_of(part) for part in dataset.datasets]
        return None if None in parts else [file for part in parts for file in part or []]
    for items in (dataset, *(getattr(dataset, name, None) for name in LIST_NAMES)):
        if isinstance(items, (list, tuple)) and isinstance(dataset, Sized) and len(items) == len(dataset):
            if files := _paths(items):
                return files
    return None


def _paths(items: Sequence[Any]) -> list[bytes] | None:
    try:
        paths = [os.fsencode(item[0] if isinstance(item, (tuple, list)) else item) for item in items]
    except (TypeError, IndexError):
        return None
    # Bare names, which the dataset joins with a directory of its own, are of no use.
    return paths if paths and os.path.exists(paths[0]) else None
