"""Turns timings into Markdown tables, and puts those into docs/performance.md."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MANUAL = Path(__file__).parents[1] / "docs" / "performance.md"
MOST_ROWS = 16


class Timing(NamedTuple):
    label: str
    size: int | None  # bytes of input
    seconds: float
    ratios: dict[str, float]  # our speed as a multiple of each other contender's


def _figure(x: float) -> str:
    """Single ratios move by a tenth from run to run, so more digits would be noise."""
    return f"{x:.0f}" if x >= 9.95 else f"{x:.1f}" if x >= 0.095 else f"{x:.1g}"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    return "".join(
        f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def in_full(title: str, timings: Sequence[Timing]) -> str:
    rivals = list(dict.fromkeys(name for timing in timings for name in timing.ratios))
    has_rates = all(timing.size for timing in timings)
    rows = [[title, *["GB/s"] * has_rates, *(f"× {name}" for name in rivals)]]
    for label, size, seconds, ratios in timings:
        rates = [_figure(size / seconds / 1e9)] if has_rates else []
        columns = [_figure(ratios[name]) if name in ratios else "" for name in rivals]
        rows.append([label, *rates, *columns])
    return _markdown(rows)


def _first_ratio(timing: Timing) -> float:
    return next(iter(timing.ratios.values()))


def summary(timings: Sequence[Timing]) -> str:
    ratios = [_first_ratio(timing) for timing in timings]
    mean, least = _figure(statistics.geometric_mean(ratios)), _figure(min(ratios))
    slow, slower = (sum(ratio < limit for ratio in ratios) for limit in (0.8, 0.5))
    losses = f" {slow} are under 0.8, and {slower} under 0.5." if slow else ""
    return f"The geometric mean of all {len(ratios)} is {mean}, and the least is {least}.{losses}\n"


def in_brief(title: str, timings: Sequence[Timing]) -> str:
    """A grid if the labels' last words repeat, and otherwise the slowest cases."""
    cells = {tuple(t.label.rsplit(" ", 1)): _first_ratio(t) for t in timings if " " in t.label}
    names, columns = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))
    if (
        len(cells) == len(timings)
        and len(columns) <= 8
        and len(names) * len(columns) < 1.3 * len(cells)
    ):
        rows = [
            [name, *(_figure(cells[name, c]) if (name, c) in cells else "" for c in columns)]
            for name in names
        ]
        return _markdown([[f"{title}, × {next(iter(timings[0].ratios))}", *columns], *rows])
    if len(timings) <= MOST_ROWS:
        return in_full(title, timings)
    return in_full(f"{title}: the slowest", sorted(timings, key=_first_ratio)[:MOST_ROWS])


def update_manual(suite: str, text: str) -> None:
    """Replaces what stands between the suite's two comments, if the manual has them."""
    pattern = rf"(?s)(?<=<!-- {suite} -->\n).*?(?=<!-- end -->)"
    MANUAL.write_text(re.sub(pattern, lambda _: text, MANUAL.read_text(), count=1))
