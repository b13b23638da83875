"""Run other people's recipes as they are and with WithPairs, on the same seeds."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from scipy.stats import sem
from torch_geometric import seed_everything
from tqdm import tqdm

from benchmarks.experiments.deep.options import count
from benchmarks.recipes.loop import Scores, bare
from benchmarks.recipes.rows import Row, find_rows
from pyg_univgnn import __version__
from pyg_univgnn.nn import WithPairs

WRAPS = {"bare": bare, "wrapped": WithPairs}


def run(name: str, row: Row, wrap: str, seed: int, args: argparse.Namespace) -> Scores:
    """Return the scores of one run, which is read from its file if it has finished before."""
    path = args.out / __version__ / f"{name}-{wrap}-seed-{seed}-epochs-{args.epochs}.json"
    if not path.exists():
        data = row.load()
        seed_everything(seed)
        scores = row.recipe(WRAPS[wrap], data, **({"epochs": args.epochs} if args.epochs else {}))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps(scores))
        path.with_suffix(".tmp").replace(path)
    return json.loads(path.read_text())


def summary(name: str, row: Row, before: np.ndarray, after: np.ndarray) -> str:
    """Return a line of the table: the means, and the paired difference with its standard error."""
    digits, change = 3 if row.score.startswith("M") else 1, after - before
    spread = f" ± {sem(change):.{digits}f}" if len(change) > 1 else ""
    means = f"{before.mean():.{digits}f} | {after.mean():.{digits}f}"
    return f"| {name} | {row.score} | {means} | {change.mean():+.{digits}f}{spread} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.recipes",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option, names = parser.add_argument, list(find_rows(Path()))
    option("--rows", nargs="+", choices=names, default=names, metavar="ROW", help="to run")
    option("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4], help="of both models")
    option("--epochs", type=count, help="in place of each recipe's own")
    option("--validation", action="store_true", help="show these scores, not those of the test")
    option("--root", type=Path, default="data", help="of the data sets")
    option("--out", type=Path, default="runs/recipes", help="for finished runs, to resume from")
    args = parser.parse_args()

    torch.set_flush_denormal(True)
    part, rows = 0 if args.validation else 1, find_rows(args.root)
    lines = [
        "| recipe | score | bare | wrapped | difference |",
        "| --- | --- | ---: | ---: | ---: |",
    ]
    for name in args.rows:
        scores = [
            [run(name, rows[name], wrap, seed, args)[part] for wrap in WRAPS]
            for seed in tqdm(args.seeds, name, unit="seed")
        ]
        lines.append(summary(name, rows[name], *np.transpose(scores)))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
