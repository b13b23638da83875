"""Run other people's recipes as they are and with WithPairs, on the same seeds."""

import argparse
import json
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from scipy.stats import sem
from torch_geometric import seed_everything
from tqdm import tqdm

from benchmarks.experiments.deep.options import count
from benchmarks.recipes.loop import bare
from benchmarks.recipes.rows import Row, find_rows
from pyg_univgnn import __version__
from pyg_univgnn.nn import WithPairs

WRAPS = {"bare": bare, "wrapped": WithPairs}


def run(name: str, row: Row, wrap: str, seed: int, args: argparse.Namespace) -> list[float]:
    """Return a run's two scores and its seconds, from its file if it has finished before."""
    path = args.out / __version__ / f"{name}-{wrap}-seed-{seed}-epochs-{args.epochs}.json"
    if not path.exists():
        data = row.load()
        seed_everything(seed)
        start = perf_counter()
        scores = row.recipe(WRAPS[wrap], data, **({"epochs": args.epochs} if args.epochs else {}))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps([*scores, perf_counter() - start]))
        path.with_suffix(".tmp").replace(path)
    return json.loads(path.read_text())


def summary(name: str, row: Row, runs: np.ndarray, part: int) -> str:
    """Return a line of the table, from ``runs [seeds, wraps, 3]``. ``part`` picks the score."""
    (before, after), seconds = runs[..., part].T, runs[..., -1]
    digits, change = 3 if row.score.startswith("M") else 1, after - before
    spread = f" ± {sem(change):.{digits}f}" if len(change) > 1 else ""
    cells = name, row.score, f"{before.mean():.{digits}f}", f"{after.mean():.{digits}f}"
    slowdown = np.median(seconds[:, 1] / seconds[:, 0])
    return f"| {' | '.join(cells)} | {change.mean():+.{digits}f}{spread} | {slowdown:.1f}x |"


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
    lines = ["| recipe | score | bare | wrapped | difference | time |", "| --- " * 6 + "|"]
    for name in args.rows:
        if rows[name].file is not None and not rows[name].file.exists():
            lines.append(f"| {name} | not run: {rows[name].file} is missing | | | | |")
            continue
        runs = [
            [run(name, rows[name], wrap, seed, args) for wrap in WRAPS]
            for seed in tqdm(args.seeds, name, unit="seed")
        ]
        lines.append(summary(name, rows[name], np.array(runs), part))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
