"""Turn measurements into Markdown tables and a plot."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.cases import Case, Target
from benchmarks.measure import Figures

COLOURS = {"ours": "#0072B2", "padded": "#E69F00", "pelican-lite": "#CC79A7"}


class Result(NamedTuple):
    case: Case
    figures: Mapping[str, Figures]


def figure_rows(result: Result) -> list[str]:
    titles = [result.case.title, *[""] * (len(result.figures) - 1)]
    return [
        f"| {title} | {name} | {_number(1000 * median(seconds))} | {peak / 1e6:,.0f} |"
        for title, (name, (seconds, peak)) in zip(titles, result.figures.items(), strict=True)
    ]


def target_row(result: Result, target: Target) -> str:
    """Times are compared within each round, so that the machine's drift cancels."""
    seconds, peaks = zip(*result.figures.values(), strict=True)
    rounds = zip(*seconds, strict=True) if target.quantity == "time" else [[p / 1e6 for p in peaks]]
    values = [dict(zip(result.figures, row, strict=True)) for row in rounds]
    figures = list(map(target.figure, values))
    figure, bound = median(figures), median(map(target.bound, values))
    met = figure <= bound if target.relation == "at most" else figure >= bound
    spread = f" ({_number(min(figures))} to {_number(max(figures))})" if len(figures) > 1 else ""
    return (
        f"| {result.case.title} | {target.text} | {_number(figure)}{spread} "
        f"| {target.relation} {round(bound, 2):,g} | {'met' if met else '**missed**'} |"
    )


def plot(results: list[Result], path: Path) -> None:
    """The cases that have a rival, with each contender relative to ours."""
    from matplotlib.figure import Figure

    results = [result for result in results if "padded" in result.figures]
    figure = Figure(figsize=(10, 1.2 + 0.38 * len(results)), layout="constrained")
    quantities = {"time": lambda f: median(f.seconds), "peak memory": lambda f: f.peak_bytes}
    for axes, (label, read) in zip(
        figure.subplots(1, 2, sharey=True), quantities.items(), strict=True
    ):
        axes.axvline(1, color=COLOURS["ours"], label="ours")
        for name, marker, shift in (("padded", "o", 0.12), ("pelican-lite", "D", -0.12)):
            points = [
                (read(figures[name]) / read(figures["ours"]), shift - row)
                for row, (_, figures) in enumerate(results)
                if name in figures
            ]
            axes.scatter(
                *zip(*points, strict=True) if points else ([], []),
                marker=marker,
                color=COLOURS[name],
                label=name,
            )
        axes.set(xscale="log", xlabel=f"{label}, as a multiple of ours")
        axes.set_yticks(range(0, -len(results), -1), [result.case.title for result in results])
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.savefig(path, dpi=110)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
