"""Tells foreread the order of a sampler or a loop that it cannot infer.

    loader = DataLoader(dataset, sampler=foreread.hinted(sampler, dataset))
    for start in foreread.ahead(starts, lambda start: [("train.bin", start, 4096)]): ...

A hint only makes reads faster. Without a sidecar, training goes on after one warning.
"""

from ._ahead import ahead
from ._sampler import Hinted, hinted
from ._sidecar import HintWarning

__all__ = ["HintWarning", "Hinted", "ahead", "hinted"]
