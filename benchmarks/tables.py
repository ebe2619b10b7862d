"""Turns timings into Markdown, and puts that into results.md and docs/performance.md."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).with_name("results.md")
MANUAL = Path(__file__).parents[1] / "docs" / "performance.md"
MOST_ROWS = 120


class Timing(NamedTuple):
    label: str
    size: int | None  # bytes of input
    seconds: float
    ratios: dict[str, float]  # our speed as a multiple of each other contender's

    @property
    def first_ratio(self) -> float:
        return next(iter(self.ratios.values()))

    def __str__(self) -> str:
        ratios = ", ".join(f"{figure(ratio)} × {name}" for name, ratio in self.ratios.items())
        return f"{self.label}: {self.seconds * 1e3:.3g} ms, {ratios}"


def figure(x: float) -> str:
    """Single ratios move by a tenth from run to run, so more digits would be noise."""
    return f"{x:.0f}" if x >= 9.95 else f"{x:.1f}" if x >= 0.195 else f"{x:.2f}"


def markdown(rows: Sequence[Sequence[object]]) -> str:
    lines = rows[0], ["---"] * len(rows[0]), *rows[1:]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def average_and_worst(timings: Sequence[Timing]) -> tuple[str, str]:
    ratios = [timing.first_ratio for timing in timings]
    return figure(statistics.geometric_mean(ratios)), figure(min(ratios))


def in_full(timings: Sequence[Timing]) -> str:
    rivals = list(dict.fromkeys(name for timing in timings for name in timing.ratios))
    slow = sum(timing.first_ratio < 0.8 for timing in timings)
    totals = [
        ["against", "cells", "geometric mean", "worst", "cells under 0.8"],
        [next(iter(timings[0].ratios)), len(timings), *average_and_worst(timings), slow],
    ]
    has_rates, heading = all(timing.size for timing in timings), "cell"
    if len(timings) > MOST_ROWS:
        heading = f"the slowest {MOST_ROWS} cells"
        timings = sorted(timings, key=lambda timing: timing.first_ratio)[:MOST_ROWS]
    rows = [[heading, *["GB/s"] * has_rates, *(f"× {name}" for name in rivals)]]
    for label, size, seconds, ratios in timings:
        rates = [figure(size / seconds / 1e9)] if has_rates else []
        columns = [figure(ratios[name]) if name in ratios else "" for name in rivals]
        rows.append([label, *rates, *columns])
    return f"{markdown(totals)}\n{markdown(rows)}"


def _core_grid(timings: Sequence[Timing]) -> str:
    cells = {tuple(timing.label.split()[1:]): timing.ratios for timing in timings}
    names, layouts = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))

    def row(name: str, rival: str, title: str) -> list[str]:
        ratios = (figure(cells[name, layout][rival]) for layout in layouts)
        return [f"`{name}`", title, *ratios]

    rivals = {"jax": "jax.numpy", "torch": "PyTorch", "numpy": "NumPy"}
    rows = [row(name, *rival) for rival in rivals.items() for name in names]
    return markdown([["function", "against", *layouts], *rows])


def record_section(suite: str, text: str) -> None:
    sections = re.split(r"(?m)^(?=## )", RESULTS.read_text())
    by_title = {section.partition("\n")[0]: section for section in sections}
    by_title[f"## {suite}"] = f"## {suite}\n\n{text}"
    RESULTS.write_text("\n".join(section.strip() + "\n" for section in by_title.values()))


def record(suite: str, conditions: str, timings: Sequence[Timing]) -> None:
    """The manual gets the last two cells of the suite's row, and the table of `core`."""
    record_section(suite, f"{conditions}\n\n{in_full(timings)}")
    row = rf"(?m)^(\| `{suite}` \|.*\|)[^|]*\|[^|]*\|$"
    manual = re.sub(
        row, r"\1 {} | {} |".format(*average_and_worst(timings)), MANUAL.read_text(), count=1
    )
    if suite == "core":
        manual = re.sub(r"(?s)(?<=<!-- core -->\n).*(?=<!-- end -->)", _core_grid(timings), manual)
    MANUAL.write_text(manual)
