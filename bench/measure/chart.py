"""Draws a race's epoch times as an SVG bar chart."""

import statistics
from collections.abc import Iterable
from html import escape
from typing import Any

from .sites import TITLES

WIDTH, LEFT, LONGEST, BAR = 720, 112, 422, 16
# A page of its own colour reads the same on a light site and a dark one.
STYLE = (
    "text{font:13px sans-serif;fill:#1f2328}.title{font-weight:600;font-size:14px}.note{fill:#59636e}"
    "rect{fill:#9aa4af}.foreread,.run{fill:#0969da}.later{opacity:.55}.page{fill:#fff}"
)


def seconds(runs: list[dict[str, Any]], epoch: int) -> float:
    return float(statistics.median_low(run["epochs"][epoch]["seconds"] for run in runs))


def draw(scenarios: Iterable[dict[str, Any]]) -> str:
    shapes, y = [], 8

    def text(x: float, words: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y + 13}" class="{style}">{escape(words)}</text>')

    for scenario in scenarios:
        runs = {target: scenario["runs"][target] for target in TITLES if target in scenario["runs"]}
        times = {t: [seconds(r, at) for at in range(min(2, len(r[0]["epochs"])))] for t, r in runs.items()}
        scale = LONGEST / max(map(max, times.values()))
        y += 6
        text(16, scenario["title"], "title")
        y += 19
        text(16, scenario["terms"], "note")
        y += 26
        for target, epochs in times.items():
            text(16, TITLES[target], "title" if target in ("foreread", "run") else "")
            for at, taken in enumerate(epochs):
                style = f"{target} later" if at else target
                shapes.append(
                    f'<rect x="{LEFT}" y="{y}" width="{taken * scale:.1f}" height="{BAR}" class="{style}"/>'
                )
                text(
                    LEFT + taken * scale + 6, f"{taken:.1f} s, {'second epoch' if at else 'cold first epoch'}"
                )
                y += BAR + 2
            y += 8
    text(16, "Seconds for an epoch; shorter is better. The NAS and the accelerator are emulated.", "note")
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 28}" role="img">'
    )
    page = '<title>Epoch times</title><rect class="page" width="100%" height="100%" rx="6"/>'
    return "\n".join([opening, f"<style>{STYLE}</style>", page, *shapes, "</svg>\n"])
