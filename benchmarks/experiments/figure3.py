"""Rerun Figure 3 of Keriven and Peyré: the error of one-layer networks by order and width.

The defaults are the paper's protocol, which takes half a day of one core. Run the same command
again to resume it.
"""

import argparse
import os
import signal
import sys
from itertools import product
from pathlib import Path

import torch

from benchmarks.experiments.paper_experiment import report
from benchmarks.experiments.paper_experiment.networks import NORMALISATIONS, OUT_ORDERS
from benchmarks.experiments.paper_experiment.training import Run
from benchmarks.experiments.paper_experiment.workers import finish

QUICK = {"widths": [5, 20], "runs": 1, "graphs": 1400, "epochs": 40, "out": "runs/quick"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option, tasks = parser.add_argument, list(OUT_ORDERS)
    option("--quick", action="store_true", help=f"a few minutes: the defaults become {QUICK}")
    option("--tasks", nargs="+", choices=tasks, default=tasks, help="one panel each")
    option("--orders", type=int, nargs="+", choices=[1, 2, 3, 4], default=[1, 2, 3], help="k")
    option("--widths", type=int, nargs="+", default=[5, 10, 22, 47, 100], help="hidden channels")
    option("--runs", type=int, default=5, help="seeds to average over")
    option("--seed", type=int, default=0, help="the first; it decides graphs, weights and batches")
    option("--graphs", type=int, default=14_000, help="to train on, and to test on")
    option("--epochs", type=int, default=150, help="for each network")
    option(
        "--normalisation",
        choices=list(NORMALISATIONS),
        default="paper",
        help="sums, the orbit basis and the paper's initial weights, or UniversalLayer's defaults",
    )
    option(
        "--schedule",
        choices=["steps", "constant"],
        default="steps",
        help="steps multiply the rate of 1e-3 by k / 10 every 24 epochs, as the paper's code does",
    )
    option(
        "--out",
        type=Path,
        default=Path("runs/figure3"),
        help="for checkpoints, and the latest command's results",
    )
    option("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes")
    option("--device", default="cpu", help="such as cpu or cuda")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    args = parser.parse_args()
    if min(*args.widths, args.runs, args.epochs, args.jobs) < 1 or args.graphs < 2 or args.seed < 0:
        parser.error(
            "--widths, --runs, --epochs and --jobs must be at least 1, --graphs 2 and --seed 0"
        )
    torch.empty(0, device=args.device)  # Fails here, and not in every worker.
    return args


def main() -> None:
    args = parse_arguments()
    widths, seeds = tuple(sorted(set(args.widths))), range(args.seed, args.seed + args.runs)
    # The longest runs go first, so that no process is left alone with one at the end.
    runs = [
        Run(task, order, args.normalisation, args.schedule, widths, args.graphs, args.epochs, seed)
        for order, seed, task in product(
            sorted(set(args.orders), reverse=True), seeds, dict.fromkeys(args.tasks)
        )
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the workers would outlive us.
    try:
        finish(runs, args.out, args.jobs, args.device)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes after the last finished epoch.")

    rows = report.collect(runs, args.out)
    report.write_csv(rows, args.out / "figure3.csv")
    report.draw(rows, args.out / "figure3.png")
    minutes = sum(run.state(args.out)["seconds"] for run in runs) / 60
    print(f"\nMean squared errors, after {minutes:.0f} minutes of processor time:\n")
    print(f"{report.table(rows)}\n\nWrote figure3.png and figure3.csv to {args.out}")


if __name__ == "__main__":
    main()
