"""Turns the JSON of the benchmarks into one table."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import chart
from .trial import Goal, number, ratio

Results = dict[str, Any]

OTHERS = ("local", "nas", "rclone")
LEGEND = (
    "The gap is foreread's time or cost over that of the best other target; for a job, in the cold epoch. "
    "An epoch marked ~ is scaled from its first seconds, which leaves out any warming."
)


@dataclass
class Row:
    quantity: str = ""
    values: dict[str, list[float]] = field(default_factory=dict)
    """For each target: a value, or one for each epoch or goal."""
    goals: list[Goal] = field(default_factory=list)
    machine: Results | None = None
    scaled: list[str] = field(default_factory=list)
    """The targets that were timed for a part of an epoch."""
    failure: str = ""

    @property
    def gap(self) -> float | None:
        others = [self.values[target][0] for target in OTHERS if target in self.values]
        if not others or "foreread" not in self.values:
            return None
        own, is_rate = self.values["foreread"][0], self.quantity.endswith("/s")
        return ratio(max(others), own) if is_rate else ratio(own, min(others))


def _goals(result: Results) -> list[Goal]:
    return [Goal(goal["what"], goal["figure"], goal["at_least"], goal["at_most"]) for goal in result["goals"]]


def _job(results: Results, name: str) -> Row:
    job = results["scenarios"][name]
    row = Row("s for each epoch", {}, _goals(job), results["machine"])
    for target, runs in job["runs"].items():
        epochs = runs[0]["epochs"]
        times = [chart.seconds(runs, at) for at in range(len(epochs))]
        row.values["foreread" if target == "run" else target] = times
        row.scaled += [target] * ("scaled" in epochs[0])
    if missing := job.get("unfinished"):
        row.failure = f"no result for {', '.join(missing)}"
    return row


def _limit(results: Results, name: str) -> Row:
    """Shows the first quantity that has a baseline, or else the figures of the goals."""
    result = results["rows"][name]
    goals = _goals(result)
    for quantity, targets in result["samples"].items():
        if len(targets) > 1:
            medians = {target: [statistics.median(values)] for target, values in targets.items()}
            return Row(quantity, medians, goals, result["machine"])
    figures = {goal.what: goal.figure for goal in goals if goal.figure is not None}
    return Row("; ".join(figures), {"foreread": list(figures.values())}, goals, result["machine"])


def _nodes(results: Results, name: str) -> Row:
    cases = {"local": results["cases"]["local"], "foreread": results["cases"][name]}
    times = {target: [case["epochs"][1]["seconds"]] for target, case in cases.items()}
    goals = [goal for goal in _goals(results) if goal.what.startswith(f"{name}:")]
    return Row("s for epoch 2", times, goals, results["machine"])


READERS = {"race": _job, "libraries": _job, "limits": _limit, "nodes": _nodes}


def _row(result: Path) -> Row:
    """The file is named for its command and its part, as in `race-seeded.json`."""
    suite, name = result.stem.split("-", 1)
    try:
        return READERS[suite](json.loads(result.read_text()), name)
    except (FileNotFoundError, json.JSONDecodeError, KeyError):
        return Row(failure="no result")


def has_result(result: Path) -> bool:
    return not _row(result).failure


def read(directory: Path) -> dict[str, Row]:
    """A row for each piece that was begun."""
    logs = sorted(directory.glob("*-*.log"))
    return {log.stem.replace("-", ":", 1): _row(log.with_suffix(".json")) for log in logs}


def _judgement(row: Row) -> str:
    missed = [
        f"{goal.what} is {number(goal.figure or 0)}, against {goal.bound}"
        for goal in row.goals
        if goal.met is False
    ]
    faults = [f"**Failed:** {row.failure}"] * bool(row.failure)
    faults += [f"**Missed:** {'; '.join(missed)}"] * bool(missed)
    return ". ".join(faults) or ("Met" if row.goals and all(goal.met for goal in row.goals) else "Not judged")


def _gap(row: Row | None) -> str:
    if row and row.gap is not None:
        return number(row.gap)
    return "Failed" if row and row.failure else ""


def _cell(row: Row, target: str) -> str:
    return "~" * (target in row.scaled) + "; ".join(map(number, row.values.get(target, [])))


def markdown(rows: dict[str, Row], small: dict[str, Row] | None = None) -> str:
    """Of `small`, only the gaps are shown."""
    headings = ["Work", "Figure", "Local disk", "Bare NAS", "rclone", "foreread", "Gap"]
    headings += ["Gap, small input", "Goals"] if small else ["Goals"]
    lines = [headings, ["---"] * len(headings)]
    for piece, row in sorted(rows.items(), key=lambda item: -(item[1].gap or 0)):
        values = [_cell(row, target) for target in (*OTHERS, "foreread")]
        gaps = [_gap(row), _gap(small.get(piece))] if small else [_gap(row)]
        lines.append([f"`{piece}`", row.quantity, *values, *gaps, _judgement(row)])
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    machines = {
        "{foreread} on {cores} cores of {cpu}, Linux {kernel}".format(**row.machine)
        for row in rows.values()
        if row.machine
    }
    return f"{table}\n\n{LEGEND}\nMeasured: {'; '.join(sorted(machines)) or 'nothing'}."
