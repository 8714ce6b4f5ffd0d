"""Tells foreread the order of a sampler that it cannot infer.

    loader = DataLoader(dataset, sampler=foreread.hinted(sampler, dataset))

A hint only makes reads faster. Without a sidecar, training goes on after one warning.
"""

from ._sampler import Hinted, hinted
from ._sidecar import HintWarning

__all__ = ["HintWarning", "Hinted", "hinted"]
