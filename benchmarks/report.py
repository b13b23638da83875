"""Turn measurements into Markdown tables and a plot."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.measure import Figures
from benchmarks.targets import Case, Target

PEER_STYLES = {
    "padded": ("#E69F00", "o", 0.18),
    "pelican-lite": ("#CC79A7", "D", -0.18),
    "by size": ("#000000", "x", -0.06),
    "paper": ("#009E73", "s", 0.06),
}
"""The peers that compute our function: a colour, a marker and a shift in the plot."""


class Result(NamedTuple):
    case: Case
    figures: Mapping[str, Figures]
    roles: Mapping[str, tuple[str, Sequence[str]]] = {}
    """Each contender's ``role`` and ``of``."""

    def named(self, role: str, subject: str) -> list[str]:
        return [name for name, (has, of) in self.roles.items() if has == role and subject in of]

    def ratios(self, name: str, others: Sequence[str]) -> list[float]:
        """In each round, its time over the sum of theirs, so that the machine's drift cancels."""
        rounds = zip(*(self.figures[each].seconds for each in (name, *others)), strict=False)
        return [first / sum(rest) for first, *rest in rounds]


def figure_rows(result: Result) -> list[str]:
    titles = [result.case.title, *[""] * (len(result.figures) - 1)]
    return [
        f"| {title} | {name} | {_number(1000 * median(seconds))} | {peak / 1e6:,.0f} |"
        for title, (name, (seconds, peak)) in zip(titles, result.figures.items(), strict=True)
    ]


def ratio_rows(result: Result) -> Iterator[str]:
    """Each of ours over its floor, and over its fastest peer."""
    for name, figures in result.figures.items():
        floors, peers = result.named("floor", name), result.named("peer", name)
        cells = ["none", "", "none", "", ""]
        if floors:
            cells[:2] = " + ".join(floors), _spread(result.ratios(name, floors))
        if peers:
            best = min(peers, key=lambda peer: median(result.figures[peer].seconds))
            peak = result.figures[best].peak_bytes
            memory = _number(figures.peak_bytes / peak) if peak > 0 else ""
            cells[2:] = best, _spread(result.ratios(name, [best])), memory
        if floors or peers:
            yield f"| {result.case.title} | {name} | {' | '.join(cells)} |"


def beside_rows(result: Result) -> Iterator[str]:
    for name in result.figures:
        for then in result.named("earlier", name):
            times = (_number(1000 * median(result.figures[each].seconds)) for each in (name, then))
            ratio = _spread(result.ratios(name, [then]))
            yield f"| {result.case.title} | {name} | {' | '.join(times)} | {ratio} |"


def target_row(result: Result, target: Target) -> str:
    """Times are compared within each round, so that the machine's drift cancels."""
    series = {
        name: seconds if target.quantity == "time" else [peak / 1e6]
        for name, (seconds, peak) in result.figures.items()
    }
    values = [
        {name: each[turn] for name, each in series.items() if turn < len(each)}
        for turn in range(max(map(len, series.values())))
    ]
    bound, figures = median(map(target.bound, values)), []
    try:
        figures.extend(map(target.figure, values))
    except KeyError as absent:  # From the start, or from the round that a slow peer sat out.
        measured, verdict = f"{absent} did not run", "not measured"
    if figures:
        met = median(figures) <= bound if target.relation == "at most" else median(figures) >= bound
        measured, verdict = _spread(figures), "met" if met else "**missed**"
    return (
        f"| {result.case.title} | {target.text} | {measured} "
        f"| {target.relation} {round(bound, 2):,g} | {verdict} |"
    )


def plot(results: list[Result], path: Path) -> None:
    """The cases that have a rival, with each contender relative to ours."""
    from matplotlib.figure import Figure

    results = [result for result in results if {"ours", "padded"} <= set(result.figures)]
    figure = Figure(figsize=(10, 1.2 + 0.38 * len(results)), layout="constrained")
    quantities = {"time": lambda f: median(f.seconds), "peak memory": lambda f: f.peak_bytes}
    for axes, (label, read) in zip(
        figure.subplots(1, 2, sharey=True), quantities.items(), strict=True
    ):
        axes.axvline(1, color="#0072B2", label="ours")
        for name, (colour, marker, shift) in PEER_STYLES.items():
            points = [
                (read(figures[name]) / read(figures["ours"]), shift - row)
                for row, (_, figures, _) in enumerate(results)
                if name in figures
            ]
            axes.scatter(
                *zip(*points, strict=True) if points else ([], []),
                marker=marker,
                color=colour,
                label=name,
            )
        axes.set(xscale="log", xlabel=f"{label}, as a multiple of ours")
        axes.set_yticks(range(0, -len(results), -1), [result.case.title for result in results])
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=5)
    figure.savefig(path, dpi=110)


def _spread(values: Sequence[float]) -> str:
    extremes = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return _number(median(values)) + extremes


def _number(value: float) -> str:
    if 0 < value < 0.1:
        return f"{value:#.2g}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
