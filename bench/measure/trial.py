"""What the rows of `bench/limits` share: repeating a measurement on each target, and judging it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

# For each quantity, for each target, the value from each repeat.
Samples = dict[str, dict[str, list[float]]]


@dataclass
class Goal:
    what: str
    figure: float | None
    """`None` where a target that it needs was left out."""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.figure is None:
            return None
        return (self.at_least or 0) <= self.figure and (self.at_most is None or self.figure <= self.at_most)

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"met": self.met}

    @property
    def bound(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return " and ".join(f"{words} {value:g}" for words, value in bounds.items() if value is not None)

    def __str__(self) -> str:
        outcome = {True: "met", False: "MISSED", None: "-"}[self.met]
        figure = "not measured" if self.figure is None else number(self.figure)
        return f"{outcome:6} {self.what}: {figure} (goal: {self.bound})"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass
class Outcome:
    method: str
    samples: Samples
    goals: list[Goal]


@dataclass
class Trial:
    targets: Sequence[str]
    repeats: int
    quick: bool
    earlier: dict[str, Samples] = field(default_factory=dict)

    def scaled(self, full: int) -> int:
        return full // 16 if self.quick else full

    @property
    def patience(self) -> float:
        """How many seconds of a slow baseline are timed."""
        return 0.5 if self.quick else 2

    @property
    def sampled(self) -> str:
        return f"The bare NAS and rclone are timed for {self.patience:g} s."

    def go_on(self, target: str) -> Callable[[], bool]:
        deadline = time.perf_counter() + self.patience
        return lambda: target not in ("nas", "rclone") or time.perf_counter() < deadline

    def each(
        self,
        measure: Callable[[str], dict[str, float]],
        skip: Sequence[str] = (),
        once: bool = False,
        slow: Sequence[str] = ("rclone",),
    ) -> Samples:
        """Targets take turns, so that drift falls on all. No goal rests on a `slow` one, so it runs once."""
        samples: Samples = {}
        for repeat in range(1 if once else self.repeats):
            for target in self.targets:
                if target not in skip and not (repeat and target in slow):
                    for quantity, value in measure(target).items():
                        samples.setdefault(quantity, {}).setdefault(target, []).append(value)
        return samples


def median(samples: Samples, quantity: str, target: str = "foreread") -> float | None:
    values = samples.get(quantity, {}).get(target)
    return statistics.median(values) if values else None


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def versus(samples: Samples, quantity: str, other: str) -> float | None:
    return ratio(median(samples, quantity), median(samples, quantity, other))
