"""Turns the saved output of `run-benches` into a Markdown table, and a chart of our speed over the best peer's."""

import argparse
import math
import re
import sys
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

OURS = "latens"
NUMBER = r"\d+(?:\.\d+)?"
# Only the pass with a cold kernel cache prints a first call without a time before it.
RESULT = re.compile(
    rf"(?P<library>[\w.-]+) +(?P<workload>\w+) +(?:(?P<time>{NUMBER}) +(?P<unit>[\w/]+) +)?"
    rf"first call +(?P<first>{NUMBER}) ms(?:;.*)?"
)

WIN, LOSS, INK, GRID = "#0072b2", "#d55e00", "#24292f", "#e1e4e8"
ROW, BAR, PLOT, MARGIN, TOP = 20, 14, 440, 16, 60
CHARACTER = 7.5
"""A generous width for one character of the chart's text, in pixels."""


@dataclass
class Workload:
    name: str
    unit: str = ""
    times: dict[str, float] = field(default_factory=dict)
    """By library."""
    cold: float | None = None
    warm: float | None = None

    def against_best(self) -> tuple[float, str] | None:
        """The best peer's time over ours, and its name. A time that was rounded to 0 gives no ratio."""
        peers = [(time, library) for library, time in self.times.items() if library != OURS]
        if not peers or 0 in self.times.values():
            return None
        time, peer = min(peers)
        return time / self.times[OURS], peer


def parse(text: str) -> list[Workload]:
    """The workloads that we have a time for, in the order that they ran."""
    found: dict[str, Workload] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (result := RESULT.fullmatch(line.strip())):
            continue
        library, name, time, unit, first = result.groups()
        workload = found.setdefault(name, Workload(name))
        if time is None:
            if library == OURS:
                workload.cold = float(first)
            continue
        if library in workload.times:
            raise ValueError(f"line {number}: a second time for {library} on {name}; give one run at a time")
        if workload.unit not in ("", unit):
            raise ValueError(f"line {number}: {name} is in {unit} here, but in {workload.unit} above")
        workload.unit, workload.times[library] = unit, float(time)
        if library == OURS:
            workload.warm = float(first)
    if workloads := [workload for workload in found.values() if OURS in workload.times]:
        return workloads
    raise ValueError(f"no results for {OURS}; expected the saved output of run-benches")


def figure(value: float | None) -> str:
    """Three significant digits, but never an exponent."""
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def factor(ratio: float) -> str:
    return f"{ratio:.2f}×" if 0.1 <= ratio < 10 else f"{figure(ratio)}×"


def table(workloads: list[Workload]) -> str:
    libraries = list(dict.fromkeys([OURS, *(library for workload in workloads for library in workload.times)]))
    has_cold = any(workload.cold is not None for workload in workloads)
    first_call = "First call, ms (cold / warm)" if has_cold else "First call, ms"
    rows = [
        ["Workload", "Unit", *libraries, f"Best peer / {OURS}", first_call],
        ["---"] * 2 + ["---:"] * (len(libraries) + 2),
    ]
    for workload in workloads:
        times = [figure(workload.times.get(library)) for library in libraries]
        ratio = factor(best[0]) if (best := workload.against_best()) else ""
        firsts = " / ".join(figure(first) for first in (workload.cold, workload.warm) if first is not None)
        rows.append([f"`{workload.name}`", re.sub("^us", "µs", workload.unit), *times, ratio, firsts])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def ticks(ratios: list[float]) -> list[float]:
    """Round values that span 1 and every ratio: 1, 2 and 5 in each decade."""
    low, high = min(*ratios, 1), max(*ratios, 2)
    decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    values = [step * 10.0**decade for decade in decades for step in (1, 2, 5)]
    start, end = max(value for value in values if value <= low), min(value for value in values if value >= high)
    return [value for value in values if start <= value <= end]


def chart(workloads: list[Workload]) -> str:
    """Bars grow from 1×, wins to the right and losses to the left, with the largest win on top."""
    bars = sorted(((*best, w.name) for w in workloads if (best := w.against_best())), key=lambda bar: -bar[0])
    if not bars:
        raise ValueError("nothing to chart: no workload has a peer's time beside ours")
    marks = ticks([ratio for ratio, _, _ in bars])
    is_crowded = marks[-1] / marks[0] > 200
    shown = [mark for mark in marks if not is_crowded or round(math.log10(mark), 6).is_integer()]
    notes = [f"{factor(ratio)} {peer}" for ratio, peer, _ in bars]
    left = 2 * MARGIN + CHARACTER * max(len(name) for _, _, name in bars)
    bottom = TOP + ROW * len(bars)
    width, height = round(left + PLOT + CHARACTER * max(map(len, notes)) + MARGIN), bottom + MARGIN

    def x(ratio: float) -> float:
        return left + PLOT * math.log(ratio / marks[0]) / math.log(marks[-1] / marks[0])

    def rule(ratio: float, colour: str) -> str:
        return f'<path d="M{x(ratio):.1f} {TOP - 4}V{bottom + 4}" stroke="{colour}"/>'

    title = f"Speed of {OURS} over the best peer (log scale)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="sans-serif" font-size="12" fill="{INK}">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<g font-size="14" font-weight="bold">{label(MARGIN, 24, title)}</g>',
        *(rule(mark, GRID) + label(x(mark), TOP - 10, f"{mark:g}×", "middle") for mark in shown),
    ]
    for row, ((ratio, _, name), note) in enumerate(zip(bars, notes, strict=True)):
        middle, (start, end) = TOP + ROW * (row + 0.5), sorted((x(1), x(ratio)))
        parts += [
            label(left - MARGIN, middle + 4, name, "end"),
            f'<rect x="{start:.1f}" y="{middle - BAR / 2:.1f}" width="{end - start:.1f}" height="{BAR}" '
            f'fill="{WIN if ratio >= 1 else LOSS}"/>',
            label(end + 6, middle + 4, note),
        ]
    return "\n".join([*parts, rule(1, INK), "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS.txt", help="what run-benches printed")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg", help="also write the chart to this file")
    options = parser.parse_args()
    try:
        workloads = parse(options.results.read_text(encoding="utf-8-sig", errors="replace"))
        if options.chart:
            options.chart.write_text(chart(workloads), encoding="utf-8")
    except OSError as error:
        sys.exit(str(error))
    except ValueError as error:
        sys.exit(f"{options.results}: {error}")
    print(table(workloads))


if __name__ == "__main__":
    main()
