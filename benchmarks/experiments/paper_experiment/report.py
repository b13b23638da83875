"""The errors of finished runs, as a table, a CSV file and the figure."""

import csv
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.experiments.paper_experiment.training import ERRORS, Run

Row = dict[str, Any]

_TITLES = {
    "invariant": "Invariant: the diameter",
    "equivariant": "Equivariant: each node's eccentricity",
}
_Y_LABELS = {
    "invariant": "mean squared error",
    "equivariant": "mean squared error, summed over nodes",
}
_STYLES = {"train": {"linestyle": "--", "marker": "x"}, "test": {"linestyle": "-", "marker": "o"}}


def collect(runs: Sequence[Run], folder: Path) -> list[Row]:
    """One row for each network, and one of width 0 for always guessing the training mean."""
    rows = {}
    for run in sorted(runs, key=lambda run: (run.task != "invariant", run.order, run.seed)):
        errors = run.state(folder)["errors"]
        settings = {name: value for name, value in asdict(run).items() if name != "widths"}
        for place, order, width in [
            (-1, 0, 0),
            *((p, run.order, w) for p, w in enumerate(run.widths)),
        ]:
            figures = {name: float(f"{errors[name][place]:.6g}") for name in ERRORS}
            row = settings | {"order": order, "width": width} | figures
            rows[run.task, order, width, run.seed] = row
    return list(rows.values())


def write_csv(rows: Sequence[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def table(rows: Sequence[Row]) -> str:
    """Means over the seeds."""
    lines = [f"{'':<32}" + "".join(f"{name.replace('_', ' '):>15}" for name in ERRORS)]
    for (task, order, width), seeds in _grouped(rows, "task", "order", "width").items():
        name = f"{task}, k = {order}, width {width}" if width else f"{task}, training mean"
        lines.append(f"{name:<32}" + "".join(f"{_mean(seeds, each):>15.2f}" for each in ERRORS))
    return "\n".join(lines)


def draw(rows: Sequence[Row], path: Path) -> None:
    tasks = _grouped([row for row in rows if row["width"]], "task")
    figure = Figure(figsize=(5.2 * len(tasks) + 1.2, 4.2), layout="constrained")
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, ((task,), of_task) in zip(panels, tasks.items(), strict=True):
        for (order,), of_order in _grouped(of_task, "order").items():
            by_width = {width: seeds for (width,), seeds in _grouped(of_order, "width").items()}
            for split, style in _STYLES.items():
                errors = [_mean(seeds, split) for seeds in by_width.values()]
                axes.plot(list(by_width), errors, color=f"C{order - 1}", fillstyle="none", **style)
        widths = sorted({row["width"] for row in of_task})
        axes.set(title=_TITLES[task], xlabel="width S", ylabel=_Y_LABELS[task], xscale="log")
        axes.set_xticks(widths, map(str, widths))
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    orders = sorted({row["order"] for row in rows if row["width"]})
    legend = [Line2D([], [], color=f"C{k - 1}", label=f"k = {k}") for k in orders]
    legend += [
        Line2D([], [], color="black", fillstyle="none", label=split, **style)
        for split, style in _STYLES.items()
    ]
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    figure.suptitle(_describe(rows), fontsize="medium")
    figure.savefig(path, dpi=120)


def _describe(rows: Sequence[Row]) -> str:
    first, seeds = rows[0], len(_grouped(rows, "seed"))
    return (
        f"{first['graphs']:,} graphs, {first['epochs']} epochs, "
        f"{'one seed' if seeds == 1 else f'mean of {seeds} seeds'}\n"
        f"normalisation: {first['normalisation']}; learning rate: {first['schedule']}"
    )


def _grouped(rows: Sequence[Row], *names: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in names), []).append(row)
    return groups


def _mean(rows: Sequence[Row], name: str) -> float:
    return mean(row[name] for row in rows)
